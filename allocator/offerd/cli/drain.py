"""`offerd drain` and `offerd undrain`."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offerd.cli.connect import connect
from offerd.cli.options import ConnectionFlag, JsonFlag, duration_flag
from offerd.cli.screen import Screen
from offerd.cli.text import duration, plural, print_json, printable, some_of
from offerd.errors import NotFound, OfferdError, Unreachable, suggest

if TYPE_CHECKING:
    from offerd.client.blocking import Client
    from offerd.views import AgentInfo

commands = typer.Typer()

_POLL_SECONDS = 0.5
_REST_RATIO = 10  # Listing a large cluster takes the master a while.
_PATIENCE_SECONDS = 300

AgentsArgument = Annotated[list[str], typer.Argument(metavar="AGENT", help="The agents' names.")]
DeadlineFlag = Annotated[
    str | None,
    duration_flag(
        "Stop what still runs after this long, as in 90s or 2h. Jobs requeue those tasks. "
        "Default: let them finish.",
    ),
]
WaitFlag = Annotated[
    bool, typer.Option("--wait", "-w", help="Show progress until no task is left.")
]


@commands.command()
def drain(
    agents: AgentsArgument,
    reason: Annotated[
        str,
        typer.Option(metavar="TEXT", help="Why, for `offerd agents` and `offerd explain` to show."),
    ] = "",
    deadline: DeadlineFlag = None,
    wait: WaitFlag = False,
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Start no more tasks on agents. Services move off them, and other tasks finish."""
    with connect(connection) as client:
        names = _known(client, agents)
        left = {name: client.drain(name, reason, deadline=deadline) for name in names}
    if wait:
        await_empty(connection, names)
        left = dict.fromkeys(names, 0)
    if as_json:
        print_json({"agents": names, "tasks": sum(left.values()), "tasks_by_agent": left})
        return
    for name, tasks in left.items():
        state = f"draining, with {plural(tasks, 'task')} still running" if tasks else "drained"
        typer.echo(f"{printable(name)} is {state}")


@commands.command()
def undrain(
    agents: AgentsArgument, as_json: JsonFlag = False, connection: ConnectionFlag = None
) -> None:
    """Return drained agents to service."""
    with connect(connection) as client:
        names = _known(client, agents)
        for name in names:
            client.undrain(name)
    if as_json:
        print_json({"agents": names})
    else:
        typer.echo("\n".join(f"{printable(name)} is in service" for name in names))


def _known(client: Client, wanted: Sequence[str]) -> list[str]:
    """One misspelt name must not leave the change half made."""
    names = {agent.name for agent in client.agents()}
    for name in wanted:
        if name not in names:
            raise NotFound(f"no agent is named {name!r}{suggest(name, names)}")
    return list(dict.fromkeys(wanted))


def await_empty(connection: Path | None, names: Collection[str]) -> None:
    screen, wanted, last = Screen(), set(names), 0
    heard = time.monotonic()
    with connect(connection) as client:
        try:
            while True:
                asked = time.monotonic()
                try:
                    busy = _still_busy(client, wanted)
                except Unreachable as error:
                    if asked - heard > _PATIENCE_SECONDS:
                        raise
                    screen.report_outage(error)
                    time.sleep(_POLL_SECONDS)
                    continue
                heard = time.monotonic()
                screen.end_outage()
                if not (tasks := sum(agent.tasks for agent in busy)):
                    return
                if screen.has_bar:
                    screen.draw_bar(printable(_progress(busy, tasks)))
                elif tasks != last:
                    screen.say(_progress(busy, tasks))
                last = tasks
                time.sleep(max(_POLL_SECONDS, min(_REST_RATIO * (heard - asked), 10)))
        except KeyboardInterrupt:
            screen.say("the drain goes on; `offerd undrain` ends it")
            raise
        finally:
            screen.draw_bar("")


def _still_busy(client: Client, names: set[str]) -> list[AgentInfo]:
    agents = [agent for agent in client.agents() if agent.name in names]
    if back := [agent.name for agent in agents if agent.state == "active"]:
        raise OfferdError(f"{some_of(back)} returned to service meanwhile")
    return [agent for agent in agents if agent.tasks]


def _progress(busy: Sequence[AgentInfo], tasks: int) -> str:
    text = f"{plural(tasks, 'task')} left on {some_of([agent.name for agent in busy])}"
    if deadlines := [agent.drain_deadline_at for agent in busy if agent.drain_deadline_at]:
        seconds = max(deadlines) - time.time()
        return f"{text}; {f'the deadline is in {duration(seconds)}' if seconds > 0 else 'stopping'}"
    return f"{text}; no deadline"
