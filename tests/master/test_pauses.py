"""What keeps a large cluster's master from stalling."""

import asyncio
import gc
import weakref
from itertools import takewhile

from offerd import daemon
from offerd.master.slices import in_slices
from offerd.together import running


class Knot:
    def __init__(self):
        self.itself = self


async def test_cycles_are_freed_when_due_and_automatic_collection_comes_back(monkeypatch):
    monkeypatch.setattr(daemon, "_HEAP_CHECK_SECONDS", 0)
    monkeypatch.setattr(daemon, "_REST_RATIO", 0)
    async with running(daemon.collect_rarely()):
        await asyncio.sleep(0)
        assert not gc.isenabled()
        freed = asyncio.Event()
        weakref.finalize(Knot(), freed.set)
        await freed.wait()
    assert gc.isenabled()


async def test_others_are_served_during_long_work():
    other = asyncio.create_task(asyncio.sleep(0))
    steps = await in_slices(takewhile(lambda _: not other.done(), range(10**7)))
    assert 0 < len(steps) < 10**7
    assert steps == list(range(len(steps)))
