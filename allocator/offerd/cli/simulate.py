"""`offerd simulate` and `offerd replay`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offerd.cli.options import JsonFlag
from offerd.cli.table import print_table
from offerd.cli.text import amounts, duration, plural, print_json, printable, some
from offerd.errors import Invalid

if TYPE_CHECKING:
    from offerd.sim.engine import Observer
    from offerd.sim.replay import Jobs, Report, Trace
    from offerd.sim.simulate import Outcome, Waiting
    from offerd.sim.usage.score import Score
    from offerd.sim.workload import Workload

MOST_ROWS = 20
MOST_NAMES = 3

commands = typer.Typer()
replay = typer.Typer(help="Run a cluster trace through the allocator.", no_args_is_help=True)
commands.add_typer(replay, name="replay")

Row = dict[str, object]
SpeedupFlag = Annotated[
    float, typer.Option(metavar="X", help="Bring arrivals X times closer. Run times stay.")
]
ScorerFlag = Annotated[
    str, typer.Option(metavar="NAME", help="safe-balance, safe-overload, spread or pack.")
]
ReportFlag = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE", help="Also write an HTML page with plots."),
]


@commands.command()
def simulate(
    scenario: Annotated[Path, typer.Argument(metavar="SCENARIO.toml")],
    page: ReportFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a scenario through the allocator, on a virtual clock."""
    from offerd.sim.scenario import check_scenario
    from offerd.sim.simulate import simulate
    from offerd.tomlfile import read_toml

    _check_page(page, scenario)
    workload = check_scenario(read_toml(scenario), str(scenario)).workload()
    with _observers(workload, None, page, scenario.name) as observers:
        outcome = simulate(workload, observers)
    (print_json if as_json else _print_outcome)(outcome)


@replay.command()
def openb(
    nodes: Annotated[Path, typer.Argument(metavar="NODES", help="CSV, plain or gzipped.")],
    pods: Annotated[Path, typer.Argument(metavar="PODS", help="CSV, plain or gzipped.")],
    speedup: SpeedupFlag = 1,
    scorer: ScorerFlag = "safe-balance",
    page: ReportFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay Alibaba's GPU cluster trace, with a framework for each class of service."""
    from offerd.core.settings import Settings
    from offerd.schema import check_model
    from offerd.sim.traces.openb import read_openb

    _check_page(page, nodes, pods)
    settings = check_model(Settings, {"scorer": scorer}, "replay")
    _replay(read_openb(nodes, pods, settings), speedup, page, pods.name, as_json)


@replay.command()
def swf(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="Plain or gzipped.")],
    speedup: SpeedupFlag = 1,
    processors: Annotated[
        int | None, typer.Option(metavar="N", help="The machine's size. Default: the log's.")
    ] = None,
    page: ReportFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay a log in the Standard Workload Format, with a gang for each job."""
    from offerd.core.settings import Settings
    from offerd.sim.traces.swf import read_swf

    _check_page(page, log)
    _replay(read_swf(log, Settings(), processors), speedup, page, log.name, as_json)


@replay.command()
def usage(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="It holds tasks.csv and usage.csv[.gz].")
    ],
    agents: Annotated[int, typer.Option(metavar="N", help="How many agents.")],
    resources: Annotated[
        str, typer.Option(metavar="TEXT", help="Each agent's, as in 'cpus:32;mem:128G'.")
    ],
    seed: Annotated[int, typer.Option(metavar="N", help="For the tasks and their lifetimes.")] = 0,
    tight: Annotated[
        bool, typer.Option("--tight", help="Each task asks for its own peak.")
    ] = False,
    firm: Annotated[
        float, typer.Option(metavar="PART", help="Make this part of the tasks firm, as in 0.25.")
    ] = 0,
    shift: Annotated[
        bool | None,
        typer.Option(help="Add each series shifted by whole days. Default: below 100 series."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A master's settings, to try them out.")
    ] = None,
    page: ReportFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay measured use through lending and eviction, against packing by requests."""
    from dataclasses import replace

    from offerd.core.resources import parse_resources
    from offerd.daemon import tune_garbage_collector
    from offerd.master.config import load_config
    from offerd.sim.progress import counter
    from offerd.sim.traces.usage import read_usage
    from offerd.sim.usage.cluster import Cluster
    from offerd.sim.usage.score import by_requests, prepare, score

    if not 0 <= firm <= 1:
        raise Invalid(f"--firm must be from 0 to 1, as in 0.25, not {firm:g}")
    _check_page(page, *directory.glob("*.csv*"), *filter(None, [config]))
    settings, each = load_config(config, {}), parse_resources(resources)
    tune_garbage_collector()
    plain, notes = prepare(read_usage(directory), agents, each, settings, tight=tight, shift=shift)
    experiment = replace(plain, seed=seed, firm_fraction=firm)
    with counter("Steps", 2 * len(experiment.tasks.used)) as advance:
        baseline = Cluster(by_requests(experiment)).run(advance)
        course = Cluster(experiment).run(advance)
    result = score(course, baseline, notes)
    if page:
        from offerd.sim.report.usage import render_usage_page

        with _writing(page):
            page.write_text(render_usage_page(directory.resolve().name, course, result), "utf-8")
    (print_json if as_json else _print_score)(result)


def _replay(trace: Trace, speedup: float, page: Path | None, name: str, as_json: bool) -> None:
    from offerd.sim.replay import Replay

    prepared = Replay(trace, speedup)
    tasks = sum(batch.count for batch in prepared.workload.batches)
    title = name if speedup == 1 else f"{name}, with a speedup of {speedup:g}"
    with _observers(prepared.workload, tasks, page, title) as observers:
        report = prepared.run(observers)
    (print_json if as_json else _print_report)(report)


def _check_page(page: Path | None, *inputs: Path) -> None:
    """A run may be long, so find out first whether its report can be made."""
    if page is None:
        return
    if not find_spec("matplotlib"):
        raise Invalid("--report needs Matplotlib: pip install 'offerd[report]'")
    with _writing(page):
        if not page.exists():
            page.touch()
            page.unlink()
        elif any(each.exists() and each.samefile(page) for each in inputs):
            raise Invalid(f"--report would overwrite the input, {page}")
        else:
            page.open("a").close()


@contextmanager
def _writing(page: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Invalid(f"cannot write {page}: {error.strerror}") from None


@contextmanager
def _observers(
    workload: Workload, tasks: int | None, page: Path | None, title: str
) -> Iterator[list[Observer]]:
    """Show a run's progress, and write its page once it is over."""
    from offerd.daemon import tune_garbage_collector
    from offerd.sim.progress import progress_bar
    from offerd.sim.timeline import Timeline

    tune_garbage_collector()
    timeline = Timeline(workload) if page else None
    with progress_bar(tasks) as bar:
        yield [bar, timeline] if timeline else [bar]
    if page and timeline:
        from offerd.sim.report.page import render_page

        text = render_page(title, timeline)
        with _writing(page):
            page.write_text(text, encoding="utf-8")


def _print_outcome(outcome: Outcome) -> None:
    typer.echo(f"After {_seconds(outcome.end_s)}:")
    any_killed = any(each.killed for each in outcome.frameworks.values())
    any_evicted = any(each.evicted for each in outcome.frameworks.values())
    frameworks: list[Row] = [
        {
            "FRAMEWORK": name,
            "RUNNING": f"{each.running:,}",
            "FINISHED": f"{each.finished:,}",
            **({"KILLED": f"{each.killed:,}"} if any_killed else {}),
            **({"EVICTED": f"{each.evicted:,}"} if any_evicted else {}),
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
            "BOOKED": amounts(each.allocated),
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
    for bound in explanation.bounds:
        yield f"{bound.name}: {bound.message}"
    for rejection in explanation.rejections:
        for detail in rejection.details:
            agents = _some(detail.examples, detail.agents, rejection.estimated)
            yield f"{rejection.predicate} ({agents}): {detail.message}"


def _some(names: Sequence[str], total: int, estimated: bool = False) -> str:
    return some(names[:MOST_NAMES], total, estimated)


def _print_report(report: Report) -> None:
    typer.echo(
        f"{plural(report.jobs, 'job')} on {plural(report.agents, 'agent')}, "
        f"over {_seconds(report.span_s)}; utilization {report.utilization:.2%}."
    )
    peak_share = max(use.peak for use in report.resources.values())
    busiest = sorted(report.frameworks.items(), key=lambda item: -item[1].jobs)
    rows = [_jobs_row(name, each, each.peak_dominant_share) for name, each in busiest]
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


def _print_score(score: Score) -> None:
    typer.echo("\n".join(score.sentences))
    _print_rows(
        [
            {"RESOURCE": name, "MEAN BOOKED": f"{part:.0%}", "MEAN USED": f"{score.used[name]:.0%}"}
            for name, part in score.booked.items()
        ]
    )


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
