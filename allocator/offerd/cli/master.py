"""`offerd master`."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offerd.cli.options import LogLevel, LogLevelFlag

if TYPE_CHECKING:
    from offerd.master.config import MasterConfig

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
    str | None,
    typer.Option(metavar="ADDR", help="For the dashboard and /metrics. Default: 127.0.0.1:7080."),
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
EtcdFlag = Annotated[
    str, typer.Option(metavar="URL[,URL]", help="Keep the state in etcd, and stand for election.")
]
MesosListenFlag = Annotated[
    str | None, typer.Option(metavar="ADDR", help="Serve the Mesos API, such as on 127.0.0.1:5050.")
]
MesosAnonymousFlag = Annotated[
    str | None,
    typer.Option(metavar="ROLE", help="Admit Mesos clients with no token, in this role."),
]


def _pem_flag(what: str) -> Any:
    return typer.Option(metavar="FILE", help=f"{what}, in PEM. Default: what `offerd init` made.")


CertFlag = Annotated[Path | None, _pem_flag("The server's certificate")]
KeyFlag = Annotated[Path | None, _pem_flag("Its key")]
CaFlag = Annotated[Path | None, _pem_flag("Its authority, for connection files")]


def endpoints(etcd: str) -> list[str]:
    return [url for url in map(str.strip, etcd.split(",")) if url]


def settings_from(flags: Mapping[str, Any]) -> "MasterConfig":
    """`master` and `dev` take the same flags, each of which stands for a key of the file."""
    from offerd.master.config import load_config

    given = {name: flags[name] for name in ("listen", "http", "advertise", "insecure")}
    given |= {f"tls.{name}": flags[f"tls_{name}"] for name in ("cert", "key", "ca")}
    given |= {f"mesos.{name}": flags[f"mesos_{name}"] for name in ("listen", "anonymous")}
    given |= {"gate.mode": flags["gate"], "etcd.endpoints": endpoints(flags["etcd"])}
    return load_config(flags["config"] and Path(flags["config"]), given)


@commands.command()
def master(
    context: typer.Context,
    data_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds the state, and connection.toml.")
    ],
    listen: ListenFlag = None,
    http: HttpFlag = None,
    config: ConfigFlag = None,
    gate: GateFlag = None,
    advertise: AdvertiseFlag = None,
    etcd: EtcdFlag = "",
    mesos_listen: MesosListenFlag = None,
    mesos_anonymous: MesosAnonymousFlag = None,
    tls_cert: CertFlag = None,
    tls_key: KeyFlag = None,
    tls_ca: CaFlag = None,
    insecure: InsecureFlag = False,
    log_level: LogLevelFlag = LogLevel.INFO,
) -> None:
    """Offer the agents' resources to frameworks. Tasks go on when the master stops."""
    import asyncio

    from offerd.daemon import run_until_signalled
    from offerd.logs import start_logging
    from offerd.master.server import serve

    settings = settings_from(context.params)

    async def serve_for_ever() -> None:
        async with serve(settings, data_dir):
            await asyncio.Future()

    start_logging(log_level)
    run_until_signalled(serve_for_ever())
