"""How a long-running process runs, and stops."""

import asyncio
import gc
import resource
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop

_DESCRIPTORS = 65_536
_YOUNG_OBJECTS = 2000


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Run `work`. SIGTERM, SIGINT or SIGHUP cancels it, once, and it cleans up as it unwinds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)  # The command line put collection off while it imported.
    uvloop.run(_supervise(work))


async def _supervise(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: task.cancelling() or task.cancel()
        )
    with suppress(asyncio.CancelledError):
        await task


def tune_garbage_collector() -> None:
    """With the defaults, scans of a large cluster's objects stall the loop for up to a second."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
