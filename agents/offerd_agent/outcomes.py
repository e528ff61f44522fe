"""From what the launcher saw to what the master is told."""

import signal

from offerd.core.status import Reason, Status, TaskState
from offerd_agent.launcher.protocol import Message

RUNNING = Status(TaskState.RUNNING)
LOST = Status(TaskState.LOST, None, Reason.LAUNCHER_LOST, "the launcher died, or its host did")
EXPIRED = Status(TaskState.LOST, None, Reason.LEASE_EXPIRED, "no master renewed its lease in time")
_FINISHED = Status(TaskState.FINISHED, 0, Reason.EXITED)


def status_of(event: Message) -> Status:
    match event:
        case {"kind": "started"}:
            return RUNNING
        case {"lease_expired": True}:
            return EXPIRED
        case {"returncode": int(code), "eviction": str(message)}:
            return Status(TaskState.KILLED, _exit_code(code), Reason.EVICTED, message)
        case {"returncode": int(code), "killed": True}:
            return Status(TaskState.KILLED, _exit_code(code), Reason.KILLED, "killed on request")
        case {"returncode": 0}:
            return _FINISHED
        case {"returncode": int(code)} if code < 0:
            message = f"ended by signal {-code} ({signal.strsignal(-code)})"
            return Status(TaskState.FAILED, _exit_code(code), Reason.SIGNALLED, message)
        case {"returncode": int(code)}:
            return Status(TaskState.FAILED, code, Reason.EXITED, f"exited with {code}")
        case {"error": str(message), "exit_code": int(code)}:
            return Status(TaskState.FAILED, code, Reason.START_FAILED, message)
    return LOST


def _exit_code(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode
