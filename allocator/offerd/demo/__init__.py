"""`offerd demo`: a small real cluster, and a story that is checked as it is told."""
