"""The agent's work directory: its lock, its identity and where a launch's files lie."""

import fcntl
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from offerd.errors import Conflict, Invalid

_LAUNCH_ID = re.compile(r"[0-9a-f]{1,128}")


def check_launch_id(launch_id: str) -> str:
    """Launch ids become file names."""
    if not _LAUNCH_ID.fullmatch(launch_id):
        raise Invalid(f"launch id {launch_id[:40]!r} is not up to 128 lower-case hex digits")
    return launch_id


@dataclass(frozen=True, slots=True)
class WorkDir:
    root: Path
    agent_id: str

    @property
    def launcher(self) -> Path:
        return self.root / "launcher"

    # These two are on every task's path, where pathlib's cost would show.
    def sandbox(self, launch_id: str) -> str:
        return f"{self.root}/sandboxes/{launch_id}"

    def output(self, launch_id: str) -> str:
        return f"{self.root}/output/{launch_id}"


@contextmanager
def claim(path: Path) -> Iterator[WorkDir]:
    """Set the directory up, and keep other agents out of it."""
    root = path.resolve()
    with ExitStack() as stack:
        try:
            (root / "sandboxes").mkdir(parents=True, exist_ok=True)
            for private in ("output", "launcher"):
                (root / private).mkdir(mode=0o700, exist_ok=True)
            lock = stack.enter_context((root / "agent.lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            agent_id = _identity(root / "agent-id")
        except BlockingIOError:
            raise Conflict(f"another agent is using the work directory {root}") from None
        except OSError as error:
            raise Invalid(f"cannot use {root} as the work directory: {error.strerror}") from None
        yield WorkDir(root, agent_id)


def _identity(path: Path) -> str:
    if not path.exists() or not path.stat().st_size:
        path.write_text(secrets.token_hex(8) + "\n")
    return path.read_text(errors="replace").strip()
