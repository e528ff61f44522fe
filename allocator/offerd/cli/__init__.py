"""The `offerd` command. Each command imports what is heavy only when it runs."""

import gc
import os
import sys
from importlib import import_module
from typing import Annotated, Any, cast

import typer
from typer.core import TyperGroup

from offerd.cli.text import say
from offerd.errors import OfferdError
from offerd.version import VERSION

# The sections of the help, in its order, and the module in which each command lives.
_SECTIONS = {
    "Start a cluster": {
        **{name: name for name in ("demo", "dev", "init", "master", "agent")},
        "perf-collector": "perf_collector",
    },
    "Run jobs": {
        "run": "jobs",
        "submit": "submit",
        "jobs": "submit",
        "ps": "ps",
        "explain": "explain",
        "logs": "jobs",
        "wait": "jobs",
        "fetch": "fetch",
        "scale": "submit",
        "rerun": "submit",
        "kill": "jobs",
    },
    "Look at the cluster": {
        "agents": "hosts",
        "frameworks": "frameworks",
        "roles": "roles",
        "pools": "hosts",
        "relations": "frameworks",
        "usage": "usage",
    },
    "Operate it": {
        "drain": "drain",
        "undrain": "drain",
        "scale-down": "scale_down",
        "users": "users",
        "audit": "users",
        "state": "state",
    },
    "Simulate": {"simulate": "simulate", "replay": "simulate", "snapshot": "snapshot"},
}
_HOMES = {name: module for homes in _SECTIONS.values() for name, module in homes.items()}
_YOUNG_OBJECTS = 200_000  # Imports make many, and no garbage. Scanning them would only take time.


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"offerd {VERSION}")
        raise typer.Exit


def _take_global_flags(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def build_commands(wanted: str = "") -> TyperGroup:
    """Gather every command. One that is `wanted` loads only its own module, and answers sooner."""
    app = typer.Typer(
        help="Share hosts among frameworks by safe, fair resource offers.",
        callback=_take_global_flags,
        no_args_is_help=True,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    for module in [_HOMES[wanted]] if wanted in _HOMES else dict.fromkeys(_HOMES.values()):
        app.add_typer(import_module(f"{__name__}.{module}").commands)
    root = cast(TyperGroup, typer.main.get_command(app))
    loaded, root.commands = cast(dict[str, Any], root.commands), {}
    for section, homes in _SECTIONS.items():
        for name in filter(loaded.get, homes):
            loaded[name].rich_help_panel = section
            root.commands[name] = loaded[name]
    _hide_switch_types(root, None)
    return root


def _hide_switch_types(command: Any, parent: typer.Context | None) -> None:
    """Typer would show `<bool>` beside each switch, its own too, as if it took a value."""
    context = typer.Context(command, parent, **command.context_settings)
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for child in getattr(command, "commands", {}).values():
        _hide_switch_types(child, context)


def main() -> None:
    wanted = sys.argv[1] if sys.argv[1:] else ""
    gc.set_threshold(_YOUNG_OBJECTS)
    if wanted not in ("run", "submit"):  # They would pass it on to tasks.
        # We do no linear algebra, for which NumPy and SciPy would each spin a thread on every core.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        build_commands(wanted)(prog_name="offerd")
    except OfferdError as error:
        say(str(error))
        sys.exit(1)
    finally:
        gc.freeze()  # Or the exit would scan every object, several times.
