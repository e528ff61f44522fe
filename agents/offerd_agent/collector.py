"""Deletes the sandboxes and output of ended tasks, oldest first."""

import asyncio
import logging
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from offerd.errors import Invalid
from offerd_agent.workdir import WorkDir, check_launch_id

log = logging.getLogger(__name__)

MOST_LAUNCHES = 100_000
READING_SECONDS = 60  # So young an output may still be on its way to its reader.
_PARTS = ("sandboxes", "output")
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
            crowded = total_bytes > self.size_bytes or count > MOST_LAUNCHES
            if age > self.seconds or (crowded and age > READING_SECONDS):
                surplus.append(launch_id)
        return surplus[::-1]


class Collector:
    """`du` and `find` follow no link, stay on one filesystem, and take a tree of any depth."""

    def __init__(
        self, work_dir: WorkDir, retention: Retention, is_needed: Callable[[str], bool]
    ) -> None:
        self._work_dir = work_dir
        self._retention = retention
        self._is_needed = is_needed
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
        found = await asyncio.to_thread(self._ages)
        ages = {each: age for each, age in found.items() if not self._is_needed(each)}
        self._sizes = {each: size for each, size in self._sizes.items() if each in ages}
        for paths in _batches([each for each in ages if each not in self._sizes]):
            for line in (await self._command("du", "-skx", *paths))[0].splitlines():
                kib, _, path = line.partition("\t")
                launch_id = path.partition("/")[2]
                self._sizes[launch_id] = self._sizes.get(launch_id, 0) + int(kib) * 1024
        surplus = await asyncio.to_thread(self._surplus, ages)
        for paths in _batches(surplus):
            await self._delete(paths)
        if surplus:
            log.info("collected the files of ended tasks", extra={"tasks": len(surplus)})

    def _ages(self) -> dict[str, float]:
        ages, now = {}, time.time()
        for part in _PARTS:
            with os.scandir(self._work_dir.root / part) as entries:
                for entry in entries:
                    with suppress(Invalid, FileNotFoundError):
                        changed = entry.stat(follow_symlinks=False).st_mtime
                        ages[check_launch_id(entry.name)] = now - changed
        return ages

    def _surplus(self, ages: dict[str, float]) -> list[str]:
        """Ages are read again, now that each of these is known to have ended."""
        fresh = self._ages() if self._retention.surplus(ages, self._sizes) else {}
        return self._retention.surplus({k: v for k, v in fresh.items() if k in ages}, self._sizes)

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
        batch = launch_ids[first : first + _LAUNCHES_PER_COMMAND]
        yield [f"{part}/{launch_id}" for launch_id in batch for part in _PARTS]
