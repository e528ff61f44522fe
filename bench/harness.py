"""Repeats benchmarks in turn with their floors, and sums up the samples."""

import gc
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

PEERS = Path(__file__).resolve().parents[2] / "shared" / "peers"

Sample = tuple[str, float]  # A row's name, and its seconds.


@dataclass(frozen=True, slots=True)
class Benchmark:
    """One pass of `measure` gives a sample for each of its rows."""

    name: str
    measure: Callable[[], Iterable[Sample]]
    floor: Callable[[], float]  # The seconds of the barest code for like work.
    target: float  # The most floors that a row may take.


@dataclass(frozen=True, slots=True)
class Spread:
    median: float
    least: float
    most: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Spread":
        return Spread(median(samples), min(samples), max(samples))


@dataclass(frozen=True, slots=True)
class Result:
    name: str
    value: float  # The median time over the floor's.
    target: float
    met: bool
    seconds: Spread
    floor_seconds: Spread


def run(benchmarks: Sequence[Benchmark], repeats: int) -> list[Result]:
    """Interleave everything, so that a noisy minute falls on rows and floors alike."""
    samples: dict[tuple[Benchmark, str], list[float]] = defaultdict(list)
    floors: dict[Benchmark, list[float]] = defaultdict(list)
    for repeat in range(1, repeats + 1):
        for benchmark in benchmarks:
            print(f"{benchmark.name}: pass {repeat} of {repeats}", file=sys.stderr)
            gc.collect()  # The last pass's cluster is not this one's garbage.
            floors[benchmark].append(benchmark.floor())
            for row, seconds in benchmark.measure():
                samples[benchmark, row].append(seconds)
    return [
        _result(benchmark, row, Spread.of(seconds), Spread.of(floors[benchmark]))
        for (benchmark, row), seconds in samples.items()
    ]


def _result(benchmark: Benchmark, row: str, seconds: Spread, floor: Spread) -> Result:
    value, target = seconds.median / floor.median, benchmark.target
    return Result(f"{benchmark.name}, {row}", value, target, value <= target, seconds, floor)


def floor_round(agents: int, frameworks: int) -> float:
    """The CPU seconds of a bare DRF loop, at its best of five."""
    program = PEERS / "floor_round.py"
    if not program.exists():
        sys.exit(f"bench: the floor to compare with is missing: {program}")
    output = subprocess.check_output([sys.executable, program, str(agents), str(frameworks)])
    return float(json.loads(output)["floor_s"])
