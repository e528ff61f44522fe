"""`offerd fetch`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offerd.cli.connect import connect
from offerd.cli.options import ConnectionFlag, JsonFlag
from offerd.cli.screen import Screen
from offerd.cli.text import plural, print_json, printable, say

if TYPE_CHECKING:
    from offerd.views import Fetched

_TROUBLES_SHOWN = 10

commands = typer.Typer()


@commands.command()
def fetch(
    id: Annotated[str, typer.Argument(metavar="ID", help="A job or a task, by any unique prefix.")],
    patterns: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATTERN",
            help="Files, directories or quoted globs in the sandbox. Default: the job's outputs.",
        ),
    ] = None,
    into: Annotated[
        Path, typer.Option(metavar="DIR", help="An array's tasks go into DIR/0, DIR/1 and so on.")
    ] = Path(),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace local files that differ.")
    ] = False,
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Bring back the files that tasks made. Exits with 1 if any is missing."""
    screen = Screen()

    def show(fetched: Fetched) -> None:
        latest = fetched.files[-1]
        so_far = f"fetched {plural(len(fetched.files), 'file')}"
        screen.draw_bar(
            printable(f"{so_far}; at {latest.task_id} of {plural(fetched.tasks, 'task')}")
        )

    with connect(connection, screen.report_outage) as client:
        try:
            on_file = show if screen.has_bar else None
            fetched = client.fetch(id, into, patterns or (), overwrite=overwrite, on_file=on_file)
        finally:
            screen.draw_bar("")
    if as_json:
        print_json(fetched)
    elif fetched.files:
        typer.echo(printable(_summary(fetched, into)))
    for trouble in fetched.troubles[:_TROUBLES_SHOWN]:
        say(printable(f"{trouble.task_id}: {trouble.message}"))
    if more := fetched.troubles[_TROUBLES_SHOWN:]:
        say(f"and {len(more):,} more; --json lists them")
    if fetched.running:
        say(f"{plural(fetched.running, 'task')} had not ended, and may write more")
    raise typer.Exit(0 if fetched.ok else 1)


def _summary(fetched: Fetched, into: Path) -> str:
    from rich.filesize import decimal

    files = fetched.files
    size = decimal(sum(file.size_bytes for file in files))
    tasks = plural(len({file.task_id for file in files}), "task")
    what = f"{plural(len(files), 'file')} ({size}) of {tasks} into {into}"
    if len(files) == 1:
        what = f"{files[0].path} ({size})"
    unchanged = sum(file.unchanged for file in files)
    return f"fetched {what}" + (f"; {unchanged:,} already there" if unchanged else "")
