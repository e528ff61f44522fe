"""`offerd dev`."""

from pathlib import Path
from typing import Annotated

import typer

from offerd.cli.master import (
    AdvertiseFlag,
    CaFlag,
    CertFlag,
    ConfigFlag,
    EtcdFlag,
    GateFlag,
    HttpFlag,
    InsecureFlag,
    KeyFlag,
    ListenFlag,
    MesosAnonymousFlag,
    MesosListenFlag,
    settings_from,
)
from offerd.cli.options import LogLevel, LogLevelFlag

commands = typer.Typer()


@commands.command()
def dev(
    context: typer.Context,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Default: one where other commands find it unaided."),
    ] = None,
    agents: Annotated[
        int, typer.Option(min=0, max=256, metavar="N", help="How many agents split this host.")
    ] = 1,
    resources: Annotated[
        str,
        typer.Option(
            metavar="TEXT", help="Of each agent, such as 'cpus:4;mem:8G'. The rest is detected."
        ),
    ] = "",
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
    log_level: LogLevelFlag = LogLevel.WARNING,
) -> None:
    """Run a master and agents on this host. Stopping it stops their tasks."""
    import shlex

    from offerd.connection import FILE_NAME, Connection, dev_data_dir
    from offerd.daemon import run_until_signalled
    from offerd.local import run_local_cluster
    from offerd.logs import start_logging

    settings = settings_from(context.params)

    def announce(connection: Connection) -> None:
        typer.echo(f"offerd is serving at {connection.masters[0]}. Ctrl-C stops it.")
        # A browser sends a fragment to nobody.
        typer.echo(f"Dashboard: {connection.http}/#token={connection.token}")
        typer.echo(f"Metrics: {connection.http}/metrics\n\nIn another terminal:")
        if data_dir:
            path = shlex.quote(str(data_dir.absolute() / FILE_NAME))
            typer.echo(f"  export OFFERD_CONNECTION={path}")
        typer.echo("  offerd run -- echo hello")

    start_logging(log_level)
    directory = data_dir or dev_data_dir()
    run_until_signalled(run_local_cluster(settings, directory, agents, resources, announce))
