"""A revocable process comes last for the CPU, and first for the host's OOM killer."""

import os
import sys
from contextlib import suppress

from offerd_agent.launcher.kernel_files import write


def step_back() -> None:
    """For the calling process and its descendants, as far as the host allows."""
    if sys.platform != "linux":
        os.nice(19)
        return
    with suppress(OSError):
        write("/proc/self/oom_score_adj", 1000)
    with suppress(OSError):  # Where each session is scheduled as a group, only this counts.
        write("/proc/self/autogroup", 19)
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def restore(pid: int) -> None:
    """Give a process that must end the CPU time to do so, as far as the host allows."""
    if sys.platform == "linux":
        with suppress(OSError):
            write(f"/proc/{pid}/autogroup", 0)
        with suppress(OSError):
            os.sched_setscheduler(pid, os.SCHED_OTHER, os.sched_param(0))
