"""Starting one task's process."""

import errno
import os
import subprocess
from contextlib import suppress

from offerd_agent.launcher.protocol import Message

_NEW_OUTPUT = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
_SHOWN_CHARACTERS = 200


class StartedBefore(Exception):
    """The launch has left its output here, though no record of it survives."""


class StartFailed(Exception):
    def __init__(self, message: str, exit_code: int = 126) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def spawn(order: Message) -> int:
    """Return the id of a process that leads a new session."""
    outputs: list[int] = []
    try:
        _make_files(order, outputs)
        return _execute(order, *outputs)
    except StartFailed as failure:
        if len(outputs) == 2:
            with suppress(OSError):
                os.write(outputs[1], f"offerd: {failure}\n".encode())
        raise
    finally:
        for descriptor in outputs:
            os.close(descriptor)


def _make_files(order: Message, outputs: list[int]) -> None:
    try:
        for stream in ("stdout", "stderr"):
            outputs.append(os.open(order[stream], _NEW_OUTPUT, 0o600))
        os.mkdir(order["sandbox"], 0o700)  # noqa: PTH102
    except FileExistsError:
        raise StartedBefore from None
    except OSError as error:
        raise StartFailed(f"cannot create {error.filename}: {error.strerror}") from None


def _execute(order: Message, stdout: int, stderr: int) -> int:
    try:
        process = subprocess.Popen(
            order["argv"],
            env=order["env"],
            cwd=order["cwd"],
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    except OSError as error:
        raise _explain(error, order) from None
    process.returncode = 0  # Or Popen would reap it, and take the exit code with it.
    return process.pid


def _explain(error: OSError, order: Message) -> StartFailed:
    program, cwd = order["argv"][0], order["cwd"]
    if error.filename == cwd != program:
        shown = repr(cwd[:_SHOWN_CHARACTERS])
        return StartFailed(f"cannot enter the working directory {shown}: {error.strerror}")
    failed = f"cannot run {program[:_SHOWN_CHARACTERS]!r}"
    if error.errno != errno.ENOENT:
        return StartFailed(f"{failed}: {error.strerror}")
    if "/" in program:
        return StartFailed(f"{failed}: no such file, or no such interpreter", 127)
    hint = "; no shell is involved, so use sh -c for a command line" if " " in program else ""
    return StartFailed(f"{failed}: not found on the task's PATH{hint}", 127)
