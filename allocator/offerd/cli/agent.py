"""`offerd agent`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from offerd.cli.options import ConnectionFlag, LogLevel, LogLevelFlag

commands = typer.Typer()


class Isolation(StrEnum):
    AUTO = "auto"
    CGROUP = "cgroup"
    PROCESS = "process"


@commands.command()
def agent(
    work_dir: Annotated[
        Path,
        typer.Option(metavar="DIR", help="Holds the agent's identity, sandboxes and task output."),
    ],
    name: Annotated[
        str,
        typer.Option(
            "--name", metavar="NAME", help="Unique in the cluster. Default: the host's name."
        ),
    ] = "",
    hostname: Annotated[
        str,
        typer.Option(
            metavar="HOST",
            help="Where other hosts reach its tasks. Default: the host's name, "
            "or localhost if the master is on loopback.",
        ),
    ] = "",
    resources: Annotated[
        str,
        typer.Option(metavar="TEXT", help="Such as 'cpus:4;mem:8G'. What it omits is detected."),
    ] = "",
    attributes: Annotated[
        str, typer.Option(metavar="TEXT", help="Such as 'rack:r1;os:linux'.")
    ] = "",
    task_user: Annotated[
        str,
        typer.Option(
            metavar="USER",
            help="The Unix user that runs every task. Default, for an agent that is root: "
            "the one that the operator maps the task's owner to, else nobody.",
        ),
    ] = "",
    isolation: Annotated[
        Isolation,
        typer.Option(
            help="How tasks are confined. auto: by cgroups where the agent may make them."
        ),
    ] = Isolation.AUTO,
    max_processes: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=2**22, help="The most processes and threads in a task's cgroup."
        ),
    ] = 8192,
    max_output: Annotated[
        str,
        typer.Option(
            metavar="SIZE",
            help="The most that is kept of a task's stdout, and of its stderr. The oldest goes.",
        ),
    ] = "128M",
    keep_for: Annotated[
        str,
        typer.Option(metavar="DURATION", help="How long an ended task's sandbox and output stay."),
    ] = "7d",
    keep_size: Annotated[
        str,
        typer.Option(
            metavar="SIZE",
            help="The most that those of all ended tasks take up. The oldest go. "
            "Default: a fifth of the filesystem.",
        ),
    ] = "",
    collector: Annotated[
        str,
        typer.Option(
            metavar="COMMAND",
            help="A program that keeps printing the host's ipc and memory traffic, "
            "such as 'offerd perf-collector'.",
        ),
    ] = "",
    connection: ConnectionFlag = None,
    log_level: LogLevelFlag = LogLevel.INFO,
) -> None:
    """Offer this host to a master, and run its tasks. They go on when the agent stops."""
    from offerd.daemon import run_until_signalled
    from offerd.logs import start_logging
    from offerd_agent.agent import run_agent
    from offerd_agent.config import AgentConfig

    start_logging(log_level)
    config = AgentConfig(
        work_dir,
        name,
        resources,
        attributes,
        hostname,
        max_output,
        task_user,
        keep_for,
        keep_size,
        collector=collector,
        isolation=isolation,
        max_processes=max_processes,
    )
    run_until_signalled(run_agent(config, connection))
