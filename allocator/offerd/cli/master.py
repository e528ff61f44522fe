"""`offerd master`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from offerd.cli.options import LogLevel, LogLevelFlag

commands = typer.Typer()


class GateMode(StrEnum):
    ON = "on"
    STRICT = "strict"
    OFF = "off"


ListenFlag = Annotated[
    str | None,
    typer.Option(metavar="ADDR", help="For gRPC. Default: 127.0.0.1:7050. Port 0 picks one."),
]
HttpFlag = Annotated[
    str | None, typer.Option(metavar="ADDR", help="For /metrics. Default: 127.0.0.1:7080.")
]
ConfigFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Settings in TOML. Flags override them.")
]
GateFlag = Annotated[
    GateMode | None, typer.Option(help="How real load limits offers. Default: on.")
]
AdvertiseFlag = Annotated[
    str | None, typer.Option(metavar="HOST", help="The host name to put in connection.toml.")
]
InsecureFlag = Annotated[
    bool, typer.Option("--insecure", help="Allow addresses beyond loopback, unencrypted.")
]


@commands.command()
def master(
    data_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds the state, and connection.toml.")
    ],
    listen: ListenFlag = None,
    http: HttpFlag = None,
    config: ConfigFlag = None,
    gate: GateFlag = None,
    advertise: AdvertiseFlag = None,
    insecure: InsecureFlag = False,
    log_level: LogLevelFlag = LogLevel.INFO,
) -> None:
    """Offer the agents' resources to frameworks. Tasks go on when the master stops."""
    import asyncio

    from offerd.daemon import run_until_signalled
    from offerd.logs import start_logging
    from offerd.master.config import load_config
    from offerd.master.server import serve

    settings = load_config(
        config, gate, listen=listen, http=http, advertise=advertise, insecure=insecure
    )

    async def serve_for_ever() -> None:
        async with serve(settings, data_dir):
            await asyncio.Future()

    start_logging(log_level)
    run_until_signalled(serve_for_ever())
