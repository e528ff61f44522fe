"""Measuring the load of the host and of each task, and summing it up for the master."""
