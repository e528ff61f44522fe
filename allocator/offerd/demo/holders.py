"""Tasks that hold as much memory as they are told to, and finish when they are told to."""

import sys
from pathlib import Path

_FINISH = -1
_STEPS_PER_SECOND = 4
_HOLD = f"""
import os, sys, time
print("attempt", os.environ.get("OFFERD_ATTEMPT"), flush=True)
held = []
while (mib := int(os.readlink(sys.argv[1]))) != {_FINISH}:
    del held[mib:]
    held += [b"x" * 2**20 for _ in range(min(mib - len(held), int(sys.argv[2])))]
    time.sleep(1 / {_STEPS_PER_SECOND})
"""


class Holders:
    """All that run `command` follow the same orders."""

    def __init__(self, path: Path, mib: int, mib_per_second: int = 1000) -> None:
        step_mib = mib_per_second // _STEPS_PER_SECOND
        self.command = [sys.executable, "-I", "-S", "-c", _HOLD, str(path), str(step_mib)]
        self._path = path
        self.hold(mib)

    def hold(self, mib: int) -> None:
        draft = self._path.with_suffix(".new")
        draft.symlink_to(str(mib))  # A link is never seen half written.
        draft.replace(self._path)

    def finish(self) -> None:
        self.hold(_FINISH)
