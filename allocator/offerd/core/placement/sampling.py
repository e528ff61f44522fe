"""When an explanation's counts of messages are estimates. The commands load it, so it is light."""

MOST_ASKED = 500  # Of the agents that one predicate rejects.


def hedge(rejected: int) -> str:
    """What goes before a count of some of those agents."""
    return "~" if rejected > MOST_ASKED else ""
