"""Deletes the sandboxes and output of ended tasks, oldest first."""

import asyncio
import logging
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from offerd_agent.workdir import LAUNCH_DIRECTORIES, WorkDir, is_launch_id

log = logging.getLogger(__name__)

MAX_LAUNCHES = 100_000
READING_SECONDS = 60  # So young an output may still be on its way to its reader.
COLLECTED = "collected by age or size (see the agent's --keep-for and --keep-size)"
_LAUNCHES_PER_COMMAND = 250
_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.5, 60.0


@dataclass(frozen=True, slots=True)
class Retention:
    seconds: float
    size_bytes: int

    def surplus(self, ages: dict[str, float], sizes: dict[str, int]) -> list[str]:
        surplus, total_bytes = [], 0
        for count, launch_id in enumerate(sorted(ages, key=ages.__getitem__), 1):
            age = ages[launch_id]
            total_bytes += sizes.get(launch_id, 0)
            crowded = total_bytes > self.size_bytes or count > MAX_LAUNCHES
            if age > self.seconds or (crowded and age > READING_SECONDS):
                surplus.append(launch_id)
        return surplus[::-1]


class Sweeper:
    """`du` and `find` follow no link, stay on one filesystem, and take a tree of any depth."""

    def __init__(
        self, work_dir: WorkDir, retention: Retention, is_needed: Callable[[str], bool]
    ) -> None:
        self._work_dir = work_dir
        self._retention = retention
        self._is_needed = is_needed
        # Of the launches that are no longer needed. Each is examined once: there may be very many.
        self._ended_at: dict[str, float] = {}
        self._sizes: dict[str, int] = {}

    def note_end(self, launch_id: str) -> None:
        """A launch's age is that of its output directory."""
        with suppress(OSError):
            os.utime(self._work_dir.output(launch_id), follow_symlinks=False)

    async def run(self) -> None:
        period = min(max(self._retention.seconds / 2, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        while True:
            try:
                await self.collect()
            except OSError as error:
                log.warning("cannot collect old sandboxes", extra={"cause": str(error)})
            await asyncio.sleep(period)

    async def collect(self) -> None:
        unknown = await asyncio.to_thread(self._unknown)
        for launch_ids in _batches([each for each in unknown if not self._is_needed(each)]):
            await self._examine(launch_ids)
        surplus = await asyncio.to_thread(self._surplus)
        for launch_ids in _batches(surplus):
            await self._delete(_paths(launch_ids))
            for launch_id in launch_ids:  # What is left of one is found again next time.
                self._forget(launch_id)
        if surplus:
            log.info("collected the files of ended tasks", extra={"tasks": len(surplus)})

    def _unknown(self) -> list[str]:
        """The launches that have yet to be examined. Those that are gone are forgotten."""
        names: set[str] = set()
        for part in LAUNCH_DIRECTORIES:
            with os.scandir(self._work_dir.root / part) as entries:
                names.update(entry.name for entry in entries)
        for launch_id in self._ended_at.keys() - names:
            self._forget(launch_id)
        return list(filter(is_launch_id, names - self._ended_at.keys()))

    async def _examine(self, launch_ids: list[str]) -> None:
        sizes = dict.fromkeys(launch_ids, 0)
        for line in (await self._command("du", "-skx", *_paths(launch_ids)))[0].splitlines():
            kib, _, path = line.partition("\t")
            sizes[path.partition("/")[2]] += int(kib) * 1024
        for launch_id in launch_ids:
            for directory in (self._work_dir.sandbox(launch_id), self._work_dir.output(launch_id)):
                with suppress(FileNotFoundError):
                    self._ended_at[launch_id] = os.lstat(directory).st_mtime
                    self._sizes[launch_id] = sizes[launch_id]

    def _surplus(self) -> list[str]:
        now = time.time()
        ages = {each: now - ended_at for each, ended_at in self._ended_at.items()}
        return self._retention.surplus(ages, self._sizes)

    def _forget(self, launch_id: str) -> None:
        del self._ended_at[launch_id], self._sizes[launch_id]

    async def _delete(self, paths: list[str]) -> None:
        paths = [each for each in paths if os.path.lexists(f"{self._work_dir.root}/{each}")]
        if not paths:  # With none, `find` would take the whole work directory.
            return
        if os.geteuid() != 0:  # Tasks leave read-only directories, as Go's module cache does.
            unlock = ("-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", ";")
            await self._command("find", *paths, "-xdev", *unlock)
        if complaint := (await self._command("find", *paths, "-xdev", "-delete"))[1]:
            log.warning("cannot delete a task's files", extra={"cause": complaint[:200]})

    async def _command(self, *argv: str) -> tuple[str, str]:
        # Popen uses vfork, which is safe beside gRPC's threads. The event loop's own fork is not.
        process = subprocess.Popen(
            argv,
            cwd=self._work_dir.root,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        try:
            return await asyncio.to_thread(process.communicate)
        finally:
            process.kill()


def _batches(launch_ids: list[str]) -> Iterator[list[str]]:
    for first in range(0, len(launch_ids), _LAUNCHES_PER_COMMAND):
        yield launch_ids[first : first + _LAUNCHES_PER_COMMAND]


def _paths(launch_ids: list[str]) -> list[str]:
    return [f"{part}/{launch_id}" for launch_id in launch_ids for part in LAUNCH_DIRECTORIES]
