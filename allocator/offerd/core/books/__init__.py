"""Who exists, and who holds what."""
