"""Flags that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


ConnectionFlag = Annotated[
    Path | None,
    typer.Option(
        "--connection",
        metavar="FILE",
        help="A master's connection.toml. Default: $OFFERD_CONNECTION, else the one in your "
        "config directory, else that of `offerd dev`.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
LogLevelFlag = Annotated[LogLevel, typer.Option(help="The least that is logged.")]


def with_group_flags(
    context: typer.Context, as_json: bool, connection: Path | None
) -> tuple[bool, Path | None]:
    """The two may come before a subcommand's name as well as after it."""
    group_json, group_connection = context.obj
    return as_json or group_json, connection or group_connection
