"""The commands that run jobs, follow them and stop them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from offerd.cli import surroundings
from offerd.cli.commentary import held_back
from offerd.cli.connect import connect
from offerd.cli.foreground import Foreground
from offerd.cli.options import ConnectionFlag, JsonFlag
from offerd.cli.screen import Screen
from offerd.cli.task_flags import TaskFlags, takes_task_flags
from offerd.cli.text import plain, plural, print_json, printable
from offerd.core.command import DEFAULT_GRACE_SECONDS, DEFAULT_KILL_SIGNAL

if TYPE_CHECKING:
    from offerd.client.blocking import Client
    from offerd.client.job_spec import JobSpec
    from offerd.views import Progress, Transcript

commands = typer.Typer()

IdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="A job or a task, by any unique prefix; or a name.")
]


@commands.command(context_settings={"allow_interspersed_args": False})
@takes_task_flags
def run(
    argv: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The program and its arguments.")
    ],
    task: TaskFlags,
    name: Annotated[str, typer.Option(metavar="TEXT", help="Default: the program's name.")] = "",
    retries: Annotated[
        int, typer.Option(metavar="N", help="Run a task that fails again, up to so many times.")
    ] = 0,
    max_running: Annotated[
        int, typer.Option(metavar="N", help="The most tasks at a time. Default: no cap.")
    ] = 0,
    priority: Annotated[
        int, typer.Option(metavar="N", help="Among your own jobs, higher ones start first.")
    ] = 0,
    after: Annotated[
        list[str] | None,
        typer.Option(metavar="JOB", help="Start once it has succeeded: id or name. Repeatable."),
    ] = None,
    ship: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Copy it into each task's sandbox, and start there."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Do not ship these. Repeatable.")
    ] = None,
    output: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Files that `fetch` brings back. Repeatable."),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print the job's id, and leave it running.")
    ] = False,
    cwd: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            readable=False,  # It need only be so on the agent.
            help="Default: this directory if the cluster shares it, else the task's sandbox.",
        ),
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option("--env", "-e", metavar="NAME=VALUE", help="Set a variable. Repeatable."),
    ] = None,
    clean_env: Annotated[
        bool, typer.Option("--clean-env", help="Pass none of your variables on.")
    ] = False,
    kill_signal: Annotated[
        str, typer.Option(metavar="SIGNAL", help="What asks a task to stop.")
    ] = DEFAULT_KILL_SIGNAL,
    kill_grace: Annotated[
        str, typer.Option(metavar="DURATION", help="The time from that signal to SIGKILL.")
    ] = f"{DEFAULT_GRACE_SECONDS:g}s",
    at_most_once: Annotated[
        bool,
        typer.Option("--at-most-once", help="Have its host stop it when cut off from the master."),
    ] = False,
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Run a command on the cluster, show its output, and exit with its code."""
    environment = {} if clean_env else dict(os.environ)  # Before `connect` adds to it.
    spec: JobSpec = {
        "command": argv,
        "name": name,
        "role": task.role,
        "count": task.count,
        "retries": retries,
        "max_running": max_running,
        "priority": priority,
        "after": after or (),
        "exclude": exclude or (),
        "outputs": output or (),
        "env": surroundings.parse_assignments(env or ()),
        "kill_signal": kill_signal,
        "kill_grace": kill_grace,
        "at_most_once": at_most_once,
    }
    spec.update(cast("JobSpec", task.options()))
    if cwd:
        spec["cwd"] = surroundings.named_directory(cwd)
    if ship:
        spec["ship"] = ship
    screen = Screen()
    with connect(connection, screen.report_outage) as client:
        spec = surroundings.settle(spec, client, None, environment)
        foreground = Foreground(client, screen)
        if not detach:
            foreground.kill_on_signals()
        submission = client.submit_job(spec)
        job_id = submission.id
        if detach:  # Otherwise the commentary will say why it waits.
            for warning in submission.warnings:
                screen.say(f"warning: {warning}")
            print_json({"id": job_id}) if as_json else typer.echo(job_id)
            return
        if as_json:
            exit_code = _attend_for_json(client, foreground, job_id)
        else:
            pieces = client.logs(job_id, follow=True)
            exit_code = foreground.attend(job_id, lambda: screen.relay(pieces, task.count > 1))
    failure = foreground.progress and foreground.progress.first_failure
    if failure and not (ship or "cwd" in spec) and surroundings.missed_directory(failure, argv):
        screen.say(surroundings.OUTPUT_HINT if output else surroundings.SANDBOX_HINT)
    raise typer.Exit(exit_code)


@commands.command()
def wait(id: IdArgument, as_json: JsonFlag = False, connection: ConnectionFlag = None) -> None:
    """Wait for a job. Exit with 0 if every task succeeded; with one task, with its code."""
    screen = Screen()
    with connect(connection, screen.report_outage) as client:
        foreground = Foreground(client, screen)
        exit_code = foreground.attend(id)
    if as_json:
        print_json(_outcome(id, foreground.progress, exit_code))
    raise typer.Exit(exit_code)


@commands.command()
def logs(
    id: IdArgument,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until every task has ended.")
    ] = False,
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Print what tasks wrote, each stream to its own."""
    screen = Screen()
    with connect(connection, screen.report_outage) as client:
        progress = client.progress(id)
        if progress.pending == progress.total:
            why = held_back(client, progress.id) or f"`offerd explain {progress.id}` says why"
            screen.say(f"{progress.id} has yet to start; {why}")
        if as_json:
            print_json(output := _transcribe(client, progress.id, follow))
            readable = not any(task.error for task in output)
        else:
            readable = screen.relay(client.logs(progress.id, follow=follow), progress.total > 1)
    raise typer.Exit(0 if readable else 1)


@commands.command()
def kill(id: IdArgument, as_json: JsonFlag = False, connection: ConnectionFlag = None) -> None:
    """Stop a job or a task, or tear a framework down."""
    with connect(connection) as client:
        killed = client.kill(id)
    if as_json:
        print_json(killed)
    elif killed.tasks:
        typer.echo(f"{printable(killed.id)}: stopping {plural(killed.tasks, 'task')}")
    else:
        typer.echo(f"{printable(killed.id)}: no task was pending or running")


def _attend_for_json(client: Client, foreground: Foreground, job_id: str) -> int:
    output: list[Transcript] = []
    exit_code = foreground.attend(job_id, lambda: output.extend(_transcribe(client, job_id, True)))
    print_json(_outcome(job_id, foreground.progress, exit_code) | {"output": output})
    return exit_code


def _transcribe(client: Client, id: str, follow: bool) -> tuple[Transcript, ...]:
    from offerd.client.output import transcribe

    return transcribe(client.logs(id, follow=follow))


def _outcome(id: str, progress: Progress | None, exit_code: int) -> dict[str, object]:
    return {"id": id, "exit_code": exit_code} | (plain(progress) if progress else {})
