"""The master's time."""

import time

_OFFSET_SECONDS = time.time() - time.monotonic()


def now_ms() -> int:
    """Time since the Unix epoch, which does not jump when the host's clock is set."""
    return int((time.monotonic() + _OFFSET_SECONDS) * 1000)
