"""What a task runs, and how it is stopped."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from offerd.errors import Invalid

KILL_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGTERM")
DEFAULT_KILL_SIGNAL = "SIGTERM"
DEFAULT_GRACE_SECONDS = 5.0
MAX_GRACE_SECONDS = 86_400
MAX_COMMAND_CHARACTERS = 512 * 1024


@dataclass(frozen=True, slots=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str = ""  # Empty: the task's sandbox.
    kill_signal: str = DEFAULT_KILL_SIGNAL
    kill_grace_seconds: float = DEFAULT_GRACE_SECONDS
    at_most_once: bool = False  # Its host stops it when the master has been silent for too long.

    def __post_init__(self) -> None:
        if not self.argv or not self.argv[0]:
            raise Invalid("the command is empty")
        text = "".join([*self.argv, *self.env, *self.env.values(), self.cwd])
        if len(text) > MAX_COMMAND_CHARACTERS:
            raise Invalid(
                f"the command and its environment have {len(text)} characters; "
                f"the limit is {MAX_COMMAND_CHARACTERS}"
            )
        if "\0" in text:
            raise Invalid("the command or its environment holds a NUL character")
        for name in self.env:
            if not name or "=" in name:
                raise Invalid(f"{name!r} is not a valid name for an environment variable")
        if self.cwd and not self.cwd.startswith("/"):
            raise Invalid(f"the working directory must be an absolute path, not {self.cwd!r}")
        if self.kill_signal not in KILL_SIGNALS:
            raise Invalid(
                f"the kill signal must be one of {', '.join(KILL_SIGNALS)}, "
                f"not {self.kill_signal!r}"
            )
        if not 0 <= self.kill_grace_seconds <= MAX_GRACE_SECONDS:
            raise Invalid(f"the grace period must be from 0 to {MAX_GRACE_SECONDS} seconds")
