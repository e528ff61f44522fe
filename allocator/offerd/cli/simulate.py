"""`offerd simulate` and `offerd replay`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offerd.cli.options import JsonFlag
from offerd.cli.table import print_table
from offerd.cli.text import amounts, duration, plural, print_json, printable

if TYPE_CHECKING:
    from offerd.sim.replay import Jobs, Report, Trace
    from offerd.sim.simulate import Outcome, Waiting

MOST_ROWS = 20
MOST_NAMES = 3

commands = typer.Typer()
replay = typer.Typer(help="Run a cluster trace through the allocator.", no_args_is_help=True)
commands.add_typer(replay, name="replay", rich_help_panel="Simulation")

Row = dict[str, object]
SpeedupFlag = Annotated[
    float, typer.Option(metavar="X", help="Bring arrivals X times closer. Run times stay.")
]
ScorerFlag = Annotated[
    str, typer.Option(metavar="NAME", help="safe-balance, safe-overload, spread or pack.")
]


@commands.command(rich_help_panel="Simulation")
def simulate(
    scenario: Annotated[Path, typer.Argument(metavar="SCENARIO.toml")], as_json: JsonFlag = False
) -> None:
    """Run a scenario through the allocator, on a virtual clock."""
    from offerd.schema import read_model
    from offerd.sim.progress import progress_bar
    from offerd.sim.scenario import Scenario
    from offerd.sim.simulate import simulate

    workload = read_model(Scenario, scenario).workload()
    with progress_bar(None) as bar:
        outcome = simulate(workload, [bar])
    (print_json if as_json else _print_outcome)(outcome)


@replay.command()
def openb(
    nodes: Annotated[Path, typer.Argument(metavar="NODES", help="CSV, plain or gzipped.")],
    pods: Annotated[Path, typer.Argument(metavar="PODS", help="CSV, plain or gzipped.")],
    speedup: SpeedupFlag = 1,
    scorer: ScorerFlag = "safe-balance",
    as_json: JsonFlag = False,
) -> None:
    """Replay Alibaba's GPU cluster trace, with a framework for each class of service."""
    from offerd.core.settings import Settings
    from offerd.schema import check_model
    from offerd.sim.traces.openb import read_openb

    settings = check_model(Settings, {"scorer": scorer}, "replay")
    _replay(read_openb(nodes, pods, settings), speedup, as_json)


def _replay(trace: Trace, speedup: float, as_json: bool) -> None:
    from offerd.sim.progress import progress_bar
    from offerd.sim.replay import Replay

    prepared = Replay(trace, speedup)
    with progress_bar(sum(batch.count for batch in prepared.workload.batches)) as bar:
        report = prepared.run([bar])
    (print_json if as_json else _print_report)(report)


def _print_outcome(outcome: Outcome) -> None:
    typer.echo(f"After {_seconds(outcome.end_s)}:")
    frameworks: list[Row] = [
        {
            "FRAMEWORK": name,
            "RUNNING": f"{each.running:,}",
            "FINISHED": f"{each.finished:,}",
            "PENDING": f"{each.pending:,}",
            "SHARE": f"{each.dominant_share:.1%}",
            "FIRST START": None if each.first_start is None else _seconds(each.first_start),
        }
        for name, each in outcome.frameworks.items()
    ]
    agents: list[Row] = [
        {
            "AGENT": name,
            "RUNNING": f"{each.tasks:,}",
            "FINISHED": f"{each.finished:,}",
            "BOOKED": amounts(each.booked),
        }
        for name, each in outcome.agents.items()
    ]
    _print_rows(frameworks)
    _print_rows(agents)
    for waiting in outcome.waiting:
        typer.echo("\n" + "\n  ".join(map(printable, _reasons(waiting))))


def _reasons(waiting: Waiting) -> Iterator[str]:
    explanation, names = waiting.explanation, waiting.frameworks
    verb = "waits" if len(names) == 1 else "wait"
    yield f"{_some(names, len(names))} {verb} for {waiting.task}: {explanation.summary}"
    for rejection in explanation.rejections:
        for detail in rejection.details:
            agents = _some(detail.examples, detail.agents)
            yield f"{rejection.predicate} ({agents}): {detail.message}"


def _some(names: Sequence[str], total: int) -> str:
    shown = names[:MOST_NAMES]
    return ", ".join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")


def _print_report(report: Report) -> None:
    typer.echo(
        f"{plural(report.jobs, 'job')} on {plural(report.agents, 'agent')}, "
        f"over {_seconds(report.span_s)}; utilization {report.utilization:.2%}."
    )
    peak_share = max(use.peak for use in report.resources.values())
    rows = [
        _jobs_row(name, each, each.peak_dominant_share) for name, each in report.frameworks.items()
    ]
    _print_rows([_jobs_row("(all)", report, peak_share), *rows])
    _print_rows(
        [
            {"RESOURCE": name, "MEAN BOOKED": f"{use.mean:.2%}", "PEAK": f"{use.peak:.1%}"}
            for name, use in report.resources.items()
        ]
    )
    skipped = [f"Skipped {cause}: {rows:,}" for cause, rows in report.skipped_because.items()]
    if remarks := [*skipped, *report.notes]:
        typer.echo("\n" + "\n".join(remarks))


def _jobs_row(name: str, jobs: Jobs, peak_share: float) -> Row:
    return {
        "FRAMEWORK": name,
        "JOBS": f"{jobs.jobs:,}",
        "FINISHED": f"{jobs.finished:,}",
        "UNPLACEABLE": f"{jobs.unplaceable:,}",
        "WAITED": f"{jobs.waited:,}",
        "MEAN WAIT": _seconds(jobs.wait_mean_s),
        "P99 WAIT": _seconds(jobs.wait_p99_s),
        "PEAK SHARE": f"{peak_share:.1%}",
    }


def _print_rows(rows: Sequence[Row]) -> None:
    if rows:
        typer.echo()
        print_table(rows[:MOST_ROWS], elastic=("BOOKED",))
    if len(rows) > MOST_ROWS:
        typer.echo(f"and {len(rows) - MOST_ROWS:,} more; --json lists them")


def _seconds(seconds: float) -> str:
    return f"{round(seconds, 3):.3g}s" if seconds < 60 else duration(seconds)
