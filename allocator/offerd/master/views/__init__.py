"""The books as operators see them. Nothing here changes any state."""
