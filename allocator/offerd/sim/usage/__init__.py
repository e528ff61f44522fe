"""Replays measured use through the agent's estimator and eviction, and the core's lending."""
