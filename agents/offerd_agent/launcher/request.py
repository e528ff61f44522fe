"""What a launch asked for, as far as the agent holds it to that."""

from typing import NamedTuple


class Request(NamedTuple):
    cpus: float = 0
    mem_mib: float = 0  # Zero: no limit.
    revocable: bool = False
