"""Repeats benchmarks in turn, and holds the medians of their figures against targets."""

import gc
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

PEERS = Path(__file__).resolve().parents[2] / "shared" / "peers"

Sample = tuple[str, float]  # A figure's name, which ends in its unit, and its value.


@dataclass(frozen=True, slots=True)
class Benchmark:
    """One pass of `measure` gives a sample of each of its figures."""

    name: str
    measure: Callable[[], Iterable[Sample]]
    most_passes: int = sys.maxsize  # For one that takes minutes.


@dataclass(frozen=True, slots=True)
class Target:
    """A bound on the median of `figure`, or on that divided by the median of `per`."""

    figure: str
    per: str = ""
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True, slots=True)
class Result:
    name: str
    value: float
    target: float | None = None
    met: bool | None = None
    samples: Sequence[float] = ()


def run(benchmarks: Sequence[Benchmark], passes: int) -> Iterable[Sample]:
    """Interleave everything, so that a noisy minute falls on offerd, peers and floors alike."""
    for number in range(1, passes + 1):
        for benchmark in benchmarks:
            if number <= benchmark.most_passes:
                print(f"pass {number} of {passes}: {benchmark.name}", file=sys.stderr)
                gc.collect()  # The last pass's cluster is not this one's garbage.
                yield from benchmark.measure()


def judge(samples: Iterable[Sample], targets: Sequence[Target]) -> list[Result]:
    """Every figure, and then each target whose figures were measured."""
    figures: dict[str, list[float]] = defaultdict(list)
    for name, value in samples:
        figures[name].append(value)
    medians = {name: median(values) for name, values in figures.items()}
    results = [Result(name, medians[name], samples=values) for name, values in figures.items()]
    measured = (t for t in targets if t.figure in medians and (not t.per or t.per in medians))
    return results + [_verdict(target, medians) for target in measured]


def _verdict(target: Target, medians: Mapping[str, float]) -> Result:
    name, value = target.figure, medians[target.figure]
    if target.per:
        name, value = f"{name} / {target.per}", value / medians[target.per]
    if target.at_least is not None:
        return Result(f"{name}: at least", value, target.at_least, value >= target.at_least)
    return Result(f"{name}: at most", value, target.at_most, value <= target.at_most)


def run_peer(program: str, *arguments: object) -> dict[str, Any]:
    """Run one of the programs that measure a peer or a floor, and return its line of JSON."""
    if not (PEERS / program).exists():
        sys.exit(f"bench: the program to compare with is missing: {PEERS / program}")
    command = [sys.executable, PEERS / program, *map(str, arguments)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])
