"""Runs the scale-down analysis in slices, between which the master serves everyone else."""

import asyncio
import time
from typing import TYPE_CHECKING

from offerd.core.events import ScaleDownAdvised
from offerd.core.shrink.analysis import Analysis
from offerd.master.slices import in_slices

if TYPE_CHECKING:
    from offerd.master.shell import Shell

_REST_RATIO = 20  # However large the cluster, the analysis takes a twentieth of the time at most.


class Adviser:
    def __init__(self, shell: "Shell") -> None:
        self._shell = shell
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        pause_seconds = every_seconds = self._shell.config.scale_down.every_ms / 1000
        while every_seconds:
            await asyncio.sleep(pause_seconds)
            started = time.monotonic()
            await self.advise()
            pause_seconds = max(every_seconds, _REST_RATIO * (time.monotonic() - started))
        await asyncio.Future()

    async def advise(self) -> None:
        async with self._turn:
            analysis = Analysis(self._shell.state)
            await in_slices(analysis.steps())
            await asyncio.sleep(0)  # Taking the advice on is a slice of its own.
            self._shell.apply(ScaleDownAdvised(analysis.advice))
            await asyncio.sleep(0)
