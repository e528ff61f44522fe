"""Long work is done in slices, between which the master serves everyone else."""

import asyncio
import time
from collections.abc import Iterable

_SLICE_SECONDS = 0.005


async def in_slices(steps: Iterable[None]) -> None:
    due = time.monotonic() + _SLICE_SECONDS
    for _ in steps:
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + _SLICE_SECONDS
