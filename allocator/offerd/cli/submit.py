"""The commands for job files: submit one, list jobs, scale a service, and rerun what failed."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offerd.cli import surroundings
from offerd.cli.connect import connect
from offerd.cli.explanation import explain_briefly
from offerd.cli.foreground import Foreground
from offerd.cli.options import ConnectionFlag, JsonFlag
from offerd.cli.screen import Screen
from offerd.cli.table import Row, print_table
from offerd.cli.text import amounts, duration, plain, plural, print_json, printable, say
from offerd.errors import Invalid, NotFound

if TYPE_CHECKING:
    from offerd.client.job_spec import JobSpec
    from offerd.views import DryRun, JobInfo

JOB_ROWS = 50
PLACEMENT_ROWS = 20

commands = typer.Typer()


@commands.command()
def submit(
    file: Annotated[
        Path, typer.Argument(metavar="JOB.toml", readable=False, help="A job file, in TOML.")
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it, and show where it would start.")
    ] = False,
    key: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Submitting it again under this key changes nothing."),
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", "-w", help="Go on as `offerd wait` does.")
    ] = False,
    clean_env: Annotated[
        bool, typer.Option("--clean-env", help="Pass none of your variables on.")
    ] = False,
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Queue the job that a file describes, and print its id."""
    environment = {} if clean_env else dict(os.environ)  # Before `connect` adds to it.
    if key is not None and not key.strip():  # Most likely a variable that was never set.
        raise Invalid("--key is empty")
    screen = Screen()
    with connect(connection, screen.report_outage) as client:
        from offerd.client.job_file import read_job

        spec = surroundings.settle(read_job(file), client, file.parent.resolve(), environment)
        if key:
            spec["key"] = key
        if dry_run:
            with _blaming(file):
                _print_dry_run(client.dry_run(spec), spec, as_json)
            return
        with _blaming(file):
            job = client.submit_job(spec)
        _warn(job.warnings)
        if job.existed:
            say(f"its key belongs to job {job.id}, so nothing new was queued")
        if not as_json:
            typer.echo(job.id)
        foreground = Foreground(client, screen)
        exit_code = foreground.attend(job.id) if wait else 0
    if as_json:
        ending = plain(foreground.progress) | {"exit_code": exit_code} if wait else {}
        print_json(plain(job) | ending)
    raise typer.Exit(exit_code)


@commands.command()
def jobs(
    id: Annotated[str, typer.Argument(metavar="JOB", help="Only this one, by id or name.")] = "",
    every: Annotated[
        bool, typer.Option("--all", "-a", help=f"Go past {JOB_ROWS} rows, as --json does.")
    ] = False,
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """List jobs: the open ones, then the latest to end."""
    with connect(connection) as client:
        listing = client.jobs(id, limit=0 if every or as_json else JOB_ROWS)
    if as_json:
        print_json(listing.jobs)
    elif not listing.jobs:
        say("no jobs yet; try `offerd run -- echo hello`")
    else:
        rows = list(map(_job_row, listing.jobs))
        print_table(rows, elastic=("NAME", "NOTE"), optional=("PRIORITY", "FAILED", "NOTE"))
        if hidden := listing.total - len(rows):
            typer.echo(f"and {hidden:,} more; --all lists them")


@commands.command()
def scale(
    id: Annotated[str, typer.Argument(metavar="JOB", help="A service, by id or name.")],
    replicas: Annotated[int, typer.Argument(metavar="N", help="How many to keep running.")],
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Change how many replicas a service has. The newest are stopped first."""
    with connect(connection) as client:
        scaled = client.scale(id, replicas)
    if as_json:
        print_json(scaled)
    else:
        typer.echo(f"{scaled.id}: from {scaled.replicas_before:,} to {plural(replicas, 'replica')}")


@commands.command()
def rerun(
    id: Annotated[str, typer.Argument(metavar="ID", help="A job, by id or name, or one task.")],
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Run again, with fresh retries, the tasks that did not succeed."""
    with connect(connection) as client:
        requeued = client.rerun(id)
    if as_json:
        print_json(requeued)
    else:
        typer.echo(f"{requeued.id}: {plural(requeued.tasks, 'task')} queued again")


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (Invalid, NotFound) as error:
        raise Invalid(f"{file}: {error}") from None


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


def _print_dry_run(dry_run: DryRun, spec: JobSpec, as_json: bool) -> None:
    _warn(dry_run.warnings)
    print_json(dry_run) if as_json else typer.echo("\n".join(_describe(dry_run, spec)))


def _describe(dry_run: DryRun, spec: JobSpec) -> Iterator[str]:
    if not (explanation := dry_run.explanation):
        yield f"Its key belongs to job {dry_run.existing_id}, so nothing new would be queued."
        return
    wanted, placed = (
        int(spec.get("replicas", spec.get("count", 1))),
        sum(dry_run.placement.values()),
    )
    tasks = plural(wanted, "replica" if "replicas" in spec else "task")
    start = "fit now, but `after` comes first" if spec.get("after") else "would start now"
    yield f"Of {tasks}, {placed:,} {start}. Each needs {amounts(explanation.resources)}."
    busiest = sorted(dry_run.placement.items(), key=lambda item: -item[1])
    width = max((len(printable(agent)) for agent, _ in busiest[:PLACEMENT_ROWS]), default=0)
    for agent, count in busiest[:PLACEMENT_ROWS]:
        yield f"  {printable(agent):{width}}  {plural(count, 'task')}"
    if rest := busiest[PLACEMENT_ROWS:]:
        yield f"  and {sum(count for _, count in rest):,} on {plural(len(rest), 'other agent')}"
    if 0 < int(spec.get("max_running", 0)) == placed < wanted:
        yield f"The rest would wait, as max_running is {placed:,}."
    elif not explanation.fits:
        yield f"Why not: {explain_briefly(explanation)}"
    elif explanation.fits <= placed < wanted:
        yield "The rest would wait for room."
    elif placed < wanted:
        yield f"The cluster has room for {explanation.fits:,} in all."


def _job_row(job: JobInfo) -> Row:
    progress, is_service = job.progress, job.replicas is not None
    failure = progress.first_failure if job.ended_at and not is_service else None
    return {
        "ID": job.id,
        "NAME": job.name,
        "USER": job.user,
        "ROLE": job.role,
        "STATE": job.state,
        "PRIORITY": job.priority or None,
        "RUNNING": f"{progress.running}/{job.replicas}" if is_service else progress.running,
        "FINISHED": None if is_service else f"{progress.finished}/{progress.total}",
        "FAILED": progress.failed + progress.lost or None,
        "AGE": duration(time.time() - job.submitted_at),
        "NOTE": job.held_back or (failure and failure.message),
    }
