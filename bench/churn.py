"""Whether memory, descriptors and disk level off while short tasks come and go without a pause.

It takes half an hour. For a trial: CHURN_MINUTES=3 python -m bench churn
"""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from bench.harness import Benchmark, Sample, Target
from bench.lone import MIB, Lone, Setup, lone_cluster, run_job, run_tasks
from bench.sealed import sealed
from offerd import Client, Framework

# Every limit is at its default. Without cgroups, tasks come fast enough to reach the limits.
# The gate would slow them down too, as the master and the clients load the same host.
SETUP = Setup("churn", ("--gate", "off"), ("--isolation", "process"))
COMMAND = ("/bin/echo", "done")
BATCH = 10
READINGS = 90
MOST_GROWTH_PERCENT = 10  # Steady growth from nothing would show as 50.
MOST_NEW_DESCRIPTORS = 16  # Two for each running task come and go.

_DAEMONS = ("master", "agent", "launcher")
_SIZES = (*(f"{each} memory" for each in _DAEMONS), "master disk", "agent disk")


@dataclass(slots=True)
class Load:
    """Small jobs from a script, and as many tasks from a framework. Each has a thread."""

    is_wanted: bool = True
    jobs: int = 0
    batches: int = 0

    @property
    def tasks(self) -> int:
        return BATCH * (self.jobs + self.batches)

    def submit(self, client: Client) -> None:
        while self.is_wanted:
            run_job(client, COMMAND, BATCH)
            self.jobs += 1

    async def launch(self, cluster: Lone) -> None:
        async with Framework("churn", connection=cluster.connection_file) as framework:
            while self.is_wanted:
                await run_tasks(framework, COMMAND, BATCH)
                self.batches += 1


def measure(minutes: float) -> Iterator[Sample]:
    with lone_cluster(SETUP) as (cluster, client), ThreadPoolExecutor() as pool:
        load, began, readings = Load(), time.monotonic(), []
        threads = pool.submit(load.submit, client), pool.submit(asyncio.run, load.launch(cluster))
        try:
            while len(readings) < READINGS and not any(each.done() for each in threads):
                due = began + 60 * minutes * (len(readings) + 1) / READINGS
                time.sleep(max(0, due - time.monotonic()))
                readings.append(reading := _read(cluster))
                shown = ", ".join(f"{name} {value:.0f}" for name, value in reading.items())
                seconds = time.monotonic() - began
                print(f"{seconds:.0f} s, {load.tasks:,} tasks: {shown}", file=sys.stderr)
        finally:
            load.is_wanted = False
        for each in threads:
            each.result()
    yield "churn: tasks", load.tasks
    yield from _growth(readings)


def _read(cluster: Lone) -> dict[str, float]:
    """Sizes are in MiB. The launcher's files are in the agent's directory."""
    reading: dict[str, float] = {}
    for name, process in cluster.processes.items():
        reading[f"{name} memory"] = process.memory_info().rss / MIB
        reading[f"{name} descriptors"] = process.num_fds()
    for name, daemon in (("master", cluster.master), ("agent", cluster.agent)):
        du = subprocess.run(["du", "-sk", daemon.home], capture_output=True)  # Files vanish.
        reading[f"{name} disk"] = int(du.stdout.split()[0]) / 1024
    return reading


def _growth(readings: list[dict[str, float]]) -> Iterator[Sample]:
    """The peak of the last third against the peak before it, as collection makes a sawtooth."""
    split = 2 * len(readings) // 3
    for name in readings[0]:
        values = [reading[name] for reading in readings]
        before, last = max(values[:split]), max(values[split:])
        if name in _SIZES:
            yield f"churn: {name}, MiB", last
            yield f"churn: {name} growth, %", 100 * (last / before - 1)
        else:
            yield f"churn: growth in {name}", last - before


_MINUTES = float(os.environ.get("CHURN_MINUTES", 30))
BENCHMARKS = (Benchmark("churn", partial(sealed, measure, _MINUTES), most_passes=1),)
TARGETS = (
    *(Target(f"churn: {name} growth, %", at_most=MOST_GROWTH_PERCENT) for name in _SIZES),
    *(
        Target(f"churn: growth in {name} descriptors", at_most=MOST_NEW_DESCRIPTORS)
        for name in _DAEMONS
    ),
)
