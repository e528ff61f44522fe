"""Programs for those who work on offerd. They are not installed with it."""
