"""Loops that live and die together."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

Loop = Coroutine[Any, Any, None]


@asynccontextmanager
async def running(*loops: Loop) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Unlike a TaskGroup's, these tasks go on while a cancelled body cleans up."""
    tasks = list(map(asyncio.create_task, loops))
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def first_to_end(tasks: list[asyncio.Task[None]]) -> None:
    """Wait for one of the tasks to end, and raise its error as it is."""
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    min(done, key=tasks.index).result()


async def run_together(*loops: Loop) -> None:
    async with running(*loops) as tasks:
        await first_to_end(tasks)
