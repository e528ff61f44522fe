"""Runs the benchmarks, prints a table and writes bench/results.json."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from bench import rounds
from bench.harness import Benchmark, Result, Spread, floor_round, run
from offerd.cli.table import print_table
from offerd.daemon import tune_garbage_collector

RESULTS = Path(__file__).with_name("results.json")
AGENTS, FRAMEWORKS, TASKS = 10_000, 1_000, 10_000
ROUND_TARGET = 20


def benchmarks(long: bool) -> list[Benchmark]:
    a_round = partial(
        Benchmark, floor=partial(floor_round, AGENTS, FRAMEWORKS), target=ROUND_TARGET
    )
    timed = (1, 2, 3, 100) if long else (1, 2, 3)
    declared = partial(rounds.declared_requests, AGENTS, FRAMEWORKS, TASKS)
    return [
        a_round("declined offers", partial(rounds.declined_offers, AGENTS, FRAMEWORKS, timed)),
        a_round("declared requests", partial(declared, shapes=1)),
        a_round("declared requests", partial(declared, shapes=50)),
    ]


def main(
    repeats: Annotated[int, typer.Option(min=1, help="Samples for each row.")] = 5,
    only: Annotated[str, typer.Option(help="Run those whose name holds this.")] = "",
    long: Annotated[bool, typer.Option("--long", help="Add the rows that take minutes.")] = False,
) -> None:
    """Time offerd beside its floors."""
    chosen = [each for each in benchmarks(long) if only in each.name]
    if not chosen:
        raise typer.BadParameter(f"no benchmark's name holds {only!r}")
    tune_garbage_collector()  # As the master does.
    results = run(chosen, repeats)
    RESULTS.write_text(json.dumps([asdict(result) for result in results], indent=2) + "\n")
    print_table([_row(result) for result in results])


def _row(result: Result) -> dict[str, object]:
    return {
        "BENCHMARK": result.name,
        "CPU MS (RANGE)": _milliseconds(result.seconds),
        "FLOOR MS (RANGE)": _milliseconds(result.floor_seconds),
        "FLOORS": f"{result.value:.1f}",
        "TARGET": f"{result.target:g}, {'met' if result.met else 'missed'}",
    }


def _milliseconds(seconds: Spread) -> str:
    return f"{seconds.median * 1000:.1f} ({seconds.least * 1000:.1f}-{seconds.most * 1000:.1f})"


if __name__ == "__main__":
    typer.run(main)
