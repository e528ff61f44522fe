"""The `offerd` command. Each command imports what is heavy only when it runs."""

import gc
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from offerd.cli.text import say
from offerd.errors import OfferdError
from offerd.version import VERSION

_MODULES = (  # In the order of the help.
    *("jobs", "submit", "ps", "fetch"),
    *("explain", "hosts", "drain", "scale_down", "usage", "frameworks", "roles", "init", "users"),
    *("dev", "demo", "master", "agent", "perf_collector", "simulate", "snapshot", "state"),
)
# The everyday commands load only their own module, and so answer sooner.
_HOMES = {"ps": "ps", "submit": "submit"} | dict.fromkeys(("run", "wait", "logs", "kill"), "jobs")
_YOUNG_OBJECTS = 200_000  # Imports make many, and no garbage. Scanning them would only take time.

app = typer.Typer(
    help="Share hosts among frameworks by safe, fair resource offers.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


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
    home = _HOMES.get(sys.argv[1]) if sys.argv[1:] else None
    gc.set_threshold(_YOUNG_OBJECTS)
    if not home:  # `run` and `submit` would pass it on to tasks.
        # We do no linear algebra, for which NumPy and SciPy would each spin a thread on every core.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for module in [home] if home else _MODULES:
        app.add_typer(import_module(f"{__name__}.{module}").commands)
    try:
        app(prog_name="offerd")
    except OfferdError as error:
        say(str(error))
        sys.exit(1)
    finally:
        gc.freeze()  # Or the exit would scan every object, several times.
