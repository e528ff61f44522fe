"""Readers of public cluster traces."""
