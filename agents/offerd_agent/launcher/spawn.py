"""Starting one task's process."""

import errno
import os
import selectors
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from offerd_agent.launcher import priority
from offerd_agent.launcher.account import acting_as
from offerd_agent.launcher.cgroup import Cgroup
from offerd_agent.launcher.parentage import die_with_parent
from offerd_agent.launcher.protocol import Message
from offerd_agent.launcher.pump import Pump
from offerd_agent.launcher.request import Request
from offerd_agent.launcher.segments import STREAMS, SegmentWriter

_SHOWN_CHARACTERS = 200


class StartedBefore(Exception):
    """The launch has left its output here, though no record of it survives."""


class StartFailed(Exception):
    def __init__(self, message: str, exit_code: int = 126) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def spawn(
    order: Message, cgroup: Cgroup | None, selector: selectors.BaseSelector
) -> tuple[int, list[Pump]]:
    """Return the id of a process that leads a new session, and the pumps of its output."""
    writers = [SegmentWriter(order["output"], each, order["max_output_bytes"]) for each in STREAMS]
    pipes: list[tuple[int, int]] = []
    try:
        _prepare(order, pipes)
        pid = _execute(order, cgroup, *(theirs for _, theirs in pipes))
    except StartFailed as failure:
        for ours, _ in pipes:
            os.close(ours)
        writers[1].write(f"offerd: {failure}\n".encode())
        raise
    finally:
        for _, theirs in pipes:
            os.close(theirs)
    return pid, [Pump(ours, each, selector) for (ours, _), each in zip(pipes, writers, strict=True)]


def _prepare(order: Message, pipes: list[tuple[int, int]]) -> None:
    try:
        for directory in ("output", "sandbox"):
            os.mkdir(order[directory], 0o700)  # noqa: PTH102
        for _ in STREAMS:
            pipes.append(os.pipe())
        if user := order["user"]:
            os.chown(order["sandbox"], user["uid"], user["gid"])
            for _, theirs in pipes:  # Or the task could not open /dev/stdout.
                os.fchown(theirs, user["uid"], user["gid"])
    except FileExistsError:
        raise StartedBefore from None
    except OSError as error:
        what = error.filename or "a pipe for the output"
        raise StartFailed(f"cannot create {what}: {error.strerror}") from None


def _execute(order: Message, cgroup: Cgroup | None, stdout: int, stderr: int) -> int:
    user = order["user"]
    # Python in the child is dear. With no change of user either, Popen can even use vfork.
    in_child: dict[str, Any] = {"user": user["uid"], "group": user["gid"]} if user else {}
    if cgroup or order["leased"] or Request.of(order).revocable:
        in_child = {"preexec_fn": partial(_confine, order, cgroup)}
    try:
        with acting_as(user):
            try:
                process = subprocess.Popen(
                    order["argv"],
                    env=order["env"],
                    cwd=order["cwd"],
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                    **in_child,
                )
            except OSError as error:
                raise _explain(error, order) from None
            except subprocess.SubprocessError:
                raise StartFailed("cannot join the task's cgroup, or become its user") from None
    except OSError as error:
        raise StartFailed(f"cannot become the user {user['name']}: {error.strerror}") from None
    process.returncode = 0  # Or Popen would reap it, and take the exit code with it.
    return process.pid


def _confine(order: Message, cgroup: Cgroup | None) -> None:
    """Runs in the child, before its program, so that nothing of the task is ever outside."""
    if user := order["user"]:
        os.seteuid(os.getuid())
    if cgroup:
        cgroup.join()
    if Request.of(order).revocable:
        priority.volunteer_for_oom_kill()
    if user:
        os.setregid(user["gid"], user["gid"])
        os.setreuid(user["uid"], user["uid"])
    if order["leased"]:  # Nobody would be left to end its lease. A change of user clears this.
        die_with_parent()


def _explain(error: OSError, order: Message) -> StartFailed:
    program, cwd = order["argv"][0], order["cwd"]
    who = f" as {order['user']['name']}" if order["user"] else ""
    if error.filename == cwd != program:
        shown = repr(cwd[:_SHOWN_CHARACTERS])
        return StartFailed(f"cannot enter the working directory {shown}{who}: {error.strerror}")
    failed = f"cannot run {program[:_SHOWN_CHARACTERS]!r}"
    if not _is_missing(error, order):
        return StartFailed(f"{failed}{who}: {error.strerror}")
    if "/" in program:
        return StartFailed(f"{failed}: no such file, or no such interpreter", 127)
    hint = "; no shell is involved, so use sh -c for a command line" if " " in program else ""
    return StartFailed(f"{failed}: not found on the task's PATH{hint}", 127)


def _is_missing(error: OSError, order: Message) -> bool:
    """A directory on the PATH that is closed to the user makes a missing program seem forbidden."""
    program = order["argv"][0]
    if error.errno != errno.EACCES or "/" in program:
        return error.errno == errno.ENOENT
    places = (Path(order["cwd"], each, program) for each in os.get_exec_path(order["env"]))
    return not any(map(os.path.lexists, places))
