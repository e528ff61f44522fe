"""The `offerd` command. Each command imports what is heavy only when it runs."""

import sys
from typing import Annotated

import typer

from offerd.cli import (
    agent,
    demo,
    dev,
    drain,
    explain,
    fetch,
    frameworks,
    hosts,
    init,
    jobs,
    master,
    perf_collector,
    ps,
    roles,
    scale_down,
    simulate,
    snapshot,
    state,
    submit,
    usage,
    users,
)
from offerd.cli.text import say
from offerd.errors import OfferdError
from offerd.version import VERSION

app = typer.Typer(
    help="Share hosts among frameworks by safe, fair resource offers.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for module in (
    jobs,
    submit,
    ps,
    fetch,
    explain,
    hosts,
    drain,
    scale_down,
    usage,
    frameworks,
    roles,
    init,
    users,
    dev,
    demo,
    master,
    agent,
    perf_collector,
    simulate,
    snapshot,
    state,
):
    app.add_typer(module.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"offerd {VERSION}")
        raise typer.Exit


@app.callback()
def _take_global_flags(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="offerd")
    except OfferdError as error:
        say(str(error))
        sys.exit(1)
