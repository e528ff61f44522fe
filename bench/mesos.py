"""Times a Mesos task from its ACCEPT to its first instruction, on an idle cluster."""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from tests.live import Cluster
from tests.mesos.wire import OPEN_DOOR, Scheduler, task

TARGET_MS = 50


def time_start(scheduler: Scheduler, stamp: Path) -> float:
    """The task reads the clock itself, so the start of `sh` and of `date` both count."""
    offer = scheduler.offer()
    sent = time.time()
    scheduler.launch(offer, task(stamp.name, offer, f"date +%s.%N > {stamp}"))
    if (status := scheduler.outcome())["state"] != "TASK_FINISHED":
        raise SystemExit(f"bench: a task failed: {status}")
    return (float(stamp.read_text()) - sent) * 1000


def main(tasks: Annotated[int, typer.Option(min=1, help="One after another.")] = 30) -> None:
    """Time Mesos tasks from ACCEPT to start."""
    with tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(Path(directory))
        try:
            cluster.start_master(OPEN_DOOR)
            cluster.start_agent("a1", "cpus:0.1;mem:32")  # One task's worth: no offer is partial.
            with Scheduler(cluster.connection) as scheduler:
                samples = [time_start(scheduler, Path(directory, f"t{n}")) for n in range(tasks)]
        finally:
            cluster.stop()
    ms = median(samples)
    print(
        f"ACCEPT to start: median {ms:.1f} ms ({min(samples):.1f}-{max(samples):.1f}); "
        f"target {TARGET_MS} ms, {'met' if ms <= TARGET_MS else 'missed'}"
    )


if __name__ == "__main__":
    typer.run(main)
