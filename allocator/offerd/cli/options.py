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

CpusFlag = Annotated[
    str | None, typer.Option(metavar="N", help="CPUs for each task. Default: 0.5.")
]
MemFlag = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Memory for each task: MiB, or as in 2G. Default: 512."),
]
ResourcesFlag = Annotated[
    str, typer.Option(metavar="TEXT", help="What else each task needs, as in 'gpus:1;disk:10G'.")
]
RoleFlag = Annotated[str, typer.Option(metavar="NAME", help="The role to run in. Default: *.")]
