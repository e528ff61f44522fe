"""The `offerd` command. Each command imports what is heavy only when it runs."""

import sys

import typer

from offerd.cli import agent, demo, dev, jobs, master, simulate, views
from offerd.errors import OfferdError

app = typer.Typer(
    help="Share hosts among frameworks by safe, fair resource offers.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for module in (jobs, views, dev, demo, master, agent, simulate):
    app.add_typer(module.commands)


def main() -> None:
    try:
        app(prog_name="offerd")
    except OfferdError as error:
        print(f"offerd: {error}", file=sys.stderr)
        sys.exit(1)
