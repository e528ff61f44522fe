"""When room for a task comes free on an agent. A hold is planned from these."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

UNKNOWN_MS = 2**62  # When a task with no time limit ends.


class Place(NamedTuple):
    """Room for one task on one agent. Places sort nearest first."""

    ready_ms: int  # Zero: it is free.
    is_new: bool  # What is held stays held, or two agents could take turns at being nearest.
    shortfall: float
    slot: int
    oldest_ms: int  # When the oldest task in the way was launched.


class Openings(NamedTuple):
    key: Hashable  # All that they depend on.
    sought: int
    held: Sequence[Place]
    new: Sequence[Place]  # The same places, for a hold that does not have them yet.
