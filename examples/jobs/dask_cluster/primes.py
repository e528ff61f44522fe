"""Count primes on a Dask cluster whose workers are an offerd service, scaled up and then down.

Dask has no authentication by default, so all of it listens on loopback: run this on `offerd dev`.
"""

import math
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import distributed

import offerd

HERE = Path(__file__).parent
PATIENCE_SECONDS = 90
BELOW, CHUNK = 100_000, 5_000


def count_primes(start):
    numbers = range(max(start, 2), start + CHUNK)
    primes = sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)
    return primes, distributed.get_worker().name


def until(condition, what):
    print(f"waiting for {what}; `offerd jobs` shows any delay's cause", file=sys.stderr)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}; see `offerd jobs` and `offerd logs`")
        time.sleep(0.1)
    return result


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that its services are killed.
    with offerd.Client() as cluster, ExitStack() as cleanup:

        def start(file, **env):
            path = {"PATH": os.environ["PATH"]}  # It leads to this same Dask.
            job = cluster.submit(**offerd.read_job(HERE / file), env=path | env)
            cleanup.callback(cluster.wait, job)
            cleanup.callback(cluster.kill, job)
            return job

        def running(job):
            return [task for task in cluster.tasks(job).tasks if task.state == "running"]

        scheduler = start("scheduler.toml")
        [task] = until(lambda: running(scheduler), "the scheduler")
        address = f"tcp://127.0.0.1:{task.ports[0]}"
        workers = start("workers.toml", SCHEDULER=address)
        dask = cleanup.enter_context(distributed.Client(address, timeout=PATIENCE_SECONDS))

        for replicas in (1, 3, 1):
            cluster.scale(workers, replicas)
            until(lambda wanted=replicas: len(dask.nthreads()) == wanted, f"{replicas} worker(s)")
            chunks = dask.map(count_primes, range(0, BELOW, CHUNK), pure=False)
            counts, names = zip(*dask.gather(chunks), strict=True)
            print(f"{sum(counts)} primes below {BELOW}, by {len(set(names))} of {replicas} workers")


if __name__ == "__main__":
    main()
