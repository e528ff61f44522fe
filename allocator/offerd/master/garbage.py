"""Makes the garbage collector's pauses rare.

Each report replaces objects, so in a large cluster most are young, and even a scan of the young
ones takes half a second. It finds next to nothing: reference counts free all but a few of a call's.
"""

import asyncio
import gc
import sys
import time

_CHECK_SECONDS = 5
_GROWTH = 2  # Of the heap, since the last scan.
_REST_RATIO = 1000  # Unless it grows so, scans take a thousandth of the time.


async def collect_rarely() -> None:
    gc.disable()
    try:
        scanned_blocks, due = sys.getallocatedblocks(), 0.0
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if time.monotonic() > due or sys.getallocatedblocks() > _GROWTH * scanned_blocks:
                started = time.thread_time()
                gc.collect()
                due = time.monotonic() + _REST_RATIO * (time.thread_time() - started)
                scanned_blocks = sys.getallocatedblocks()
    finally:
        gc.enable()
