"""The peers on the task path, each measured by its own program. `make bench` installs them."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

from bench.harness import Benchmark, Sample, run_peer

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
_CGROUPS = Path("/sys/fs/cgroup")
_FIGURES = {
    "tasks_per_s": "tasks/s",
    "cpu_ms_per_task": "CPU a task, ms",
    "latency_p50_ms": "start p50, ms",
    "latency_p99_ms": "start p99, ms",
    "control_rss_mb": "idle control, MiB",
    "host_rss_mb": "idle host, MiB",
}


def _measure(name: str, program: str, *arguments: object) -> list[Sample]:
    figures = run_peer(program, *arguments)
    print(f"{name} is at version {figures['version']}", file=sys.stderr)
    return [(f"{name}: {label}", figures[key]) for key, label in _FIGURES.items() if key in figures]


def _is_installed(name: str) -> bool:
    if not (is_installed := (TOOLS / name.lower() / "installed").exists()):
        print(f"{name} is NOT MEASURED: `make bench` has not installed it", file=sys.stderr)
    return is_installed


def _in_python(name: str) -> list[Sample]:
    program, environment = f"peer_{name.lower()}.py", TOOLS / name.lower()
    return _measure(name, program, environment) if _is_installed(name) else []


def _nomad() -> list[Sample]:
    if not _is_installed("Nomad"):
        return []
    with _tidying_after_nomad():
        return _measure("Nomad", "peer_nomad.py", TOOLS / "nomad" / "bin" / "nomad")


@contextmanager
def _tidying_after_nomad() -> Iterator[None]:
    """It leaves files and empty cgroups. The cgroups that were there before are not ours."""
    before = _nomad_cgroups()
    try:
        with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, TMPDIR=scratch):
            yield
    finally:
        for cgroup in sorted(_nomad_cgroups() - before, reverse=True):
            with suppress(OSError):
                cgroup.rmdir()


def _nomad_cgroups() -> set[Path]:
    roots = (*_CGROUPS.glob("nomad*"), *_CGROUPS.glob("*/nomad*"))
    return {Path(directory) for root in roots for directory, _, _ in os.walk(root)}


BENCHMARKS = (
    Benchmark("peer spawn", partial(_measure, "bare spawn", "peer_spawn.py")),
    Benchmark("peer Dask", partial(_in_python, "Dask")),
    Benchmark("peer Nomad", _nomad),
    Benchmark("peer Ray", partial(_in_python, "Ray")),  # Last, and so nearest to offerd in time.
)
TARGETS = ()
