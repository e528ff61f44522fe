"""Share hosts among frameworks by safe, fair resource offers."""
