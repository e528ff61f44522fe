"""Long work is done in slices, between which the master serves everyone else."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

_T = TypeVar("_T")
_SLICE_SECONDS = 0.002


async def in_slices(steps: Iterable[_T]) -> list[_T]:
    """Return what a lazy iterable yields."""
    results, due = [], time.monotonic() + _SLICE_SECONDS
    for result in steps:
        results.append(result)
        if time.monotonic() > due:
            # A call takes a dozen turns of the loop, and must not wait for a slice in each.
            await asyncio.sleep(_SLICE_SECONDS)
            due = time.monotonic() + _SLICE_SECONDS
    return results
