"""What operators promise to roles, and hold them to."""
