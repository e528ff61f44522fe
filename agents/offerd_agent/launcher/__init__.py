"""The process that starts tasks and outlives the agent. It imports the standard library alone."""
