"""Scenarios and traces, run through the real core on a virtual clock."""
