"""`offerd init`."""

from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from offerd.cli.options import JsonFlag
from offerd.cli.text import print_json, printable
from offerd.errors import Invalid

commands = typer.Typer()


@commands.command()
def init(
    data_dir: Annotated[Path, typer.Argument(metavar="DIR", help="The master's data directory.")],
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--host",
            metavar="NAME",
            help="A name or an address by which others reach a master. Repeatable. "
            "Default: this host's name.",
        ),
    ] = None,
    all_masters: Annotated[
        bool,
        typer.Option(
            "--all-masters",
            help="Each --host is another master: list them all in the connection files.",
        ),
    ] = False,
    port: Annotated[
        int, typer.Option(metavar="N", min=1, max=65_535, help="The master's, for gRPC.")
    ] = 7050,
    renew: Annotated[
        bool,
        typer.Option("--renew", help="Replace the server's certificate, and add any --host to it."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Set TLS up: make a certificate authority, a server certificate and connection files."""
    from offerd.connection import FILE_NAME
    from offerd.master.access import setup
    from offerd.master.addresses import Address
    from offerd.master.datadir import AGENT_FILE_NAME

    named = [each for text in hosts or () for each in text.split(",")]
    if renew and all_masters:
        raise Invalid("--renew changes no connection file; a master that joins is listed by itself")
    if renew:
        issued = setup.renew(data_dir, named)
    else:
        issued = setup.initialize(data_dir, named, port, all_masters)
    own, agents = data_dir / FILE_NAME, data_dir / AGENT_FILE_NAME
    if as_json:
        files = {"connection": str(own.absolute()), "agent_connection": str(agents.absolute())}
        print_json({"hosts": issued.hosts, "expires_at": issued.expires.timestamp()} | files)
        return
    lines = [f"The certificate is for {', '.join(issued.hosts)}, until {issued.expires:%Y-%m-%d}."]
    if renew:
        lines += ["Restart the master to use it. Connection files stay as they are."]
    else:
        host = issued.hosts[0]
        listen = Address("::" if ":" in host else "0.0.0.0", port)
        flags = (
            f"--data-dir {quote(str(data_dir))} --listen {quote(str(listen))} --advertise {host}"
        )
        lines += [f"{own} and {agents} now ask for TLS; replace any older copies of them."]
        if named[1:] and not all_masters:
            lines += [f"They list only {host}, until other masters join it; see --all-masters."]
        lines += ["", "Start the master:", f"  offerd master {flags}"]
        lines += [f"Copy {agents} to each host, and there run:"]
        lines += [f"  offerd agent --connection {AGENT_FILE_NAME} --work-dir /var/lib/offerd-agent"]
        lines += ["Add a user:", f"  offerd users add NAME --connection {quote(str(own))}"]
    typer.echo("\n".join(map(printable, lines)))
