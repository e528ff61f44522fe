"""The HTML report of a run. It needs the `report` extra."""
