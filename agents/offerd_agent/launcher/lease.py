"""When at-most-once tasks must stop. Time is an argument, in milliseconds of `clock_ms`."""

import sys
import time
from typing import NamedTuple

# Each counts through a suspend, and is the same for agent and launcher.
_CLOCK = time.CLOCK_BOOTTIME if sys.platform == "linux" else time.CLOCK_MONOTONIC
_LONGEST_MARGIN_MS = 1000


def clock_ms() -> int:
    return time.clock_gettime_ns(_CLOCK) // 1_000_000


class Lease(NamedTuple):
    heard_ms: int = 0  # When the agent sent the last message that a master is known to have had.
    length_ms: int = 0

    @property
    def sigkill_ms(self) -> int:
        """Short of the end, because dying takes time too."""
        return self.heard_ms + self.length_ms - min(self.length_ms // 10, _LONGEST_MARGIN_MS)

    @property
    def earliest_signal_ms(self) -> int:
        """A long grace must not use up the time for renewals."""
        return self.sigkill_ms - self.length_ms // 4

    def signal_ms(self, grace_seconds: float) -> int:
        """When a task gets its own signal."""
        return max(self.sigkill_ms - round(grace_seconds * 1000), self.earliest_signal_ms)

    def is_over(self, now_ms: int) -> bool:
        return now_ms >= self.sigkill_ms
