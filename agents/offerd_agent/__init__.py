"""The agent: it registers a host, reports its load and runs its tasks."""
