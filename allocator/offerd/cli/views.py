"""The commands that look at the cluster."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated

import typer

from offerd.cli.connect import connect
from offerd.cli.explanation import explain_fully
from offerd.cli.options import ConnectionFlag, CpusFlag, JsonFlag, MemFlag, ResourcesFlag, RoleFlag
from offerd.cli.table import print_table
from offerd.cli.text import amount, duration, print_json, say

if TYPE_CHECKING:
    from offerd.client.views import AgentInfo, Amounts, FrameworkInfo, Relation, Tally, TaskInfo

PS_ROWS = 50

commands = typer.Typer()
Row = dict[str, object]


def _optional_id(help: str) -> object:
    return typer.Argument(metavar="ID", help=f"{help} Any unique prefix will do.")


@commands.command(rich_help_panel="Jobs")
def ps(
    id: Annotated[str, _optional_id("A job, a task or a framework.")] = "",
    every: Annotated[
        bool, typer.Option("--all", "-a", help=f"Go past {PS_ROWS} rows, as --json does.")
    ] = False,
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """List tasks: the live, the pending, then the latest to end."""
    with connect(connection) as client:
        listing = client.tasks(id, limit=0 if every or as_json else PS_ROWS)
    if as_json:
        print_json(listing.tasks)
    elif not listing.tasks:
        say(f"{id} has no tasks" if id else "no tasks yet; try `offerd run -- echo hello`")
    else:
        rows = [_task_row(task, detailed=bool(id)) for task in listing.tasks]
        print_table(rows, elastic=("NAME", "FRAMEWORK", "NOTE"))
        if hidden := listing.total - len(rows):
            typer.echo(f"and {hidden:,} more; --all lists them")


@commands.command(rich_help_panel="Cluster")
def agents(as_json: JsonFlag = False, connection: ConnectionFlag = None) -> None:
    """List agents, with what is booked on them and their real load."""
    with connect(connection) as client:
        listing = client.agents()
    if as_json:
        print_json(listing)
    elif not listing:
        say("no agents yet; start one on each host with `offerd agent --work-dir DIR`")
    else:
        print_table(list(map(_agent_row, listing)), elastic=("OTHER",))


@commands.command(rich_help_panel="Cluster")
def frameworks(as_json: JsonFlag = False, connection: ConnectionFlag = None) -> None:
    """List frameworks and their shares, the next to be served first."""
    with connect(connection) as client:
        listing = client.frameworks()
    if as_json:
        print_json(listing)
    elif not listing:
        say("no frameworks now; `offerd run` starts one for you")
    else:
        print_table(list(map(_framework_row, listing)), elastic=("NAME", "ROLE"))


@commands.command(rich_help_panel="Cluster")
def relations(
    framework: Annotated[
        str, typer.Option(metavar="ID", help="Only this one, by id or name.")
    ] = "",
    agent: Annotated[str, typer.Option(metavar="NAME", help="Only this agent.")] = "",
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Show what each framework was lately offered on each agent, and what it used."""
    with connect(connection) as client:
        listing = client.relations(framework=framework, agent=agent)
    if as_json:
        print_json(listing.relations)
    elif not listing.relations:
        say("nothing was offered or used lately" + (" there" if framework or agent else ""))
    else:
        print_table(list(map(_relation_row, listing.relations)), elastic=("FRAMEWORK",))
    if listing.incomplete:
        say("older relations may be missing: each framework and agent keeps only its latest")


@commands.command(rich_help_panel="Cluster")
def explain(
    id: Annotated[str, _optional_id("A job, a task or a framework that waits.")] = "",
    cpus: CpusFlag = None,
    mem: MemFlag = None,
    resources: ResourcesFlag = "",
    role: RoleFlag = "",
    count: Annotated[int, typer.Option(hidden=True)] = 1,  # So that `run`'s flags can be pasted.
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Say how many tasks fit now, what stops the rest, and what would help."""
    with connect(connection) as client:
        explanation = client.explain(id, cpus=cpus, mem=mem, resources=resources, role=role)
    if as_json:
        print_json(explanation)
        return
    typer.echo(explain_fully(explanation))
    if count > explanation.fits > 0:
        typer.echo(f"\nOf {count:,} tasks, {count - explanation.fits:,} would wait for their turn.")


def _task_row(task: TaskInfo, detailed: bool) -> Row:
    ended_at = task.ended_at or time.time()
    return {
        "ID": task.id,
        "NAME": task.name,
        "STATE": task.state,
        "EXIT": task.exit_code,
        "AGENT": task.agent,
        "CPUS": _amount("cpus", task.resources),
        "MEM": _amount("mem", task.resources),
        "TIME": task.launched_at and duration(ended_at - task.launched_at),
        **({"NOTE": task.message} if detailed else {"FRAMEWORK": task.framework}),
    }


def _agent_row(agent: AgentInfo) -> Row:
    def booked(name: str) -> str:
        return f"{_amount(name, agent.allocated)}/{_amount(name, agent.total)}"

    def load(name: str) -> str:
        figures = agent.load.get(name)
        if figures and figures.capacity:
            return f"{figures.mean / figures.capacity:.0%}"
        return "" if agent.load else agent.load_state

    risks = [figures.risk for figures in agent.load.values()]
    others = [name for name in agent.total if name not in ("cpus", "mem", "disk", "ports")]
    return {
        "NAME": agent.name,
        "STATE": agent.state,
        "TASKS": agent.tasks,
        "CPUS": booked("cpus"),
        "MEM": booked("mem"),
        "CPU-LOAD": load("cpus"),
        "MEM-LOAD": load("mem"),
        "RISK": f"{max(risks):.2f}" if risks else None,
        "OTHER": " ".join(
            [f"{name}:{booked(name)}" for name in others]
            + [f"{name}={value}" for name, value in agent.attributes.items()]
        ),
    }


def _framework_row(framework: FrameworkInfo) -> Row:
    return {
        "ID": framework.id,
        "NAME": framework.name,
        "ROLE": framework.role,
        "STATE": framework.state,
        "WEIGHT": f"{framework.weight:g}",
        "SHARE": f"{framework.dominant_share:.1%}",
        "CPUS": _amount("cpus", framework.allocated),
        "MEM": _amount("mem", framework.allocated),
        "RUNNING": framework.running,
        "PENDING": framework.pending,
    }


def _relation_row(relation: Relation) -> Row:
    return {
        "ID": relation.framework_id,  # A user's job runners share one name.
        "FRAMEWORK": relation.framework,
        "AGENT": relation.agent,
        "OFFERED": _tally(relation.offered),
        "USED": _tally(relation.used),
    }


def _tally(tally: Tally | None) -> str | None:
    if tally is None:
        return None
    cpus, mem = _amount("cpus", tally.amounts), _amount("mem", tally.amounts)
    return f"{tally.count}x: {cpus} cpus, {mem}; {duration(time.time() - tally.last_at)} ago"


def _amount(name: str, amounts: Amounts) -> str:
    return amount(name, amounts.get(name, 0))
