"""How many short tasks a second, and how soon one starts, by the method of the peers' programs."""

import asyncio
import math
import random
import shlex
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

from bench.harness import Benchmark, Sample, Target
from bench.lone import (
    DEFAULTS,
    LIKE_PEERS,
    TRUE,
    Setup,
    cpu_seconds,
    lone_cluster,
    run_job,
    run_tasks,
)
from bench.sealed import sealed
from offerd import Framework

TASKS, STARTS = 1000, 100
PAUSE_SECONDS = (0.02, 0.08)  # Before each start, so that it finds the cluster idle.

Run = Callable[[tuple[str, ...], int], None]  # Runs so many of a command, to their end.


def measure(setup: Setup) -> Iterator[Sample]:
    with lone_cluster(setup) as (cluster, client), asyncio.Runner() as loop:
        stamps = cluster.directory / "stamps"
        stamps.mkdir()
        stamps.chmod(0o777)
        yield from _figures(f"{setup.name}, job", partial(run_job, client), stamps)
        framework = loop.run(Framework("bench", connection=cluster.connection_file).__aenter__())

        def launch(argv: tuple[str, ...], count: int) -> None:
            loop.run(run_tasks(framework, argv, count))

        launch(TRUE, 1)
        yield from _figures(f"{setup.name}, framework", launch, stamps)
        loop.run(framework.__aexit__(None))


def _figures(name: str, run: Run, stamps: Path) -> Iterator[Sample]:
    starts_ms = sorted(_time_start(run, stamps / "stamp") for _ in range(STARTS))
    for rank in (50, 99):
        yield f"{name}: start p{rank}, ms", starts_ms[math.ceil(rank * STARTS / 100) - 1]
    run(TRUE, TASKS)  # Ray's rate is that of its second batch too.
    cpu_before, began = cpu_seconds(*psutil.process_iter()), time.perf_counter()
    run(TRUE, TASKS)
    yield f"{name}: tasks/s", TASKS / (time.perf_counter() - began)
    cpu_ms = 1000 * (cpu_seconds(*psutil.process_iter()) - cpu_before)
    yield f"{name}: CPU a task, ms", cpu_ms / TASKS


def _time_start(run: Run, stamp: Path) -> float:
    """From the submission to the task's own reading of the clock, in milliseconds."""
    stamp.unlink(missing_ok=True)
    time.sleep(random.uniform(*PAUSE_SECONDS))
    argv = ("/bin/sh", "-c", f"date +%s.%N > {shlex.quote(str(stamp))}")
    submitted = time.time()
    run(argv, 1)
    return 1000 * (float(stamp.read_text()) - submitted)


BENCHMARKS = (
    Benchmark("tasks like the peers", partial(sealed, measure, LIKE_PEERS)),
    Benchmark("tasks at defaults", partial(sealed, measure, DEFAULTS)),
)
TARGETS = tuple(
    target
    for route in ("offerd, job", "offerd, framework")
    for target in (
        Target(f"{route}: tasks/s", per="Ray: tasks/s", at_least=1),
        Target(f"{route}: tasks/s", per="Nomad: tasks/s", at_least=50),
        Target(f"{route}: start p50, ms", per="Ray: start p50, ms", at_most=1),
    )
)
