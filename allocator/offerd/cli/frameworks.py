"""`offerd frameworks` and `offerd relations`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated

import typer

from offerd.cli.connect import connect
from offerd.cli.options import ConnectionFlag, JsonFlag
from offerd.cli.table import Row, print_table
from offerd.cli.text import amount_in, cell_amounts, duration, print_json, say

if TYPE_CHECKING:
    from offerd.views import FrameworkInfo, Relation, Tally

commands = typer.Typer()


@commands.command()
def frameworks(as_json: JsonFlag = False, connection: ConnectionFlag = None) -> None:
    """List frameworks and their shares, the next to be served first."""
    with connect(connection) as client:
        listing = client.frameworks()
    if as_json:
        print_json(listing)
    elif not listing:
        say("no frameworks now; `offerd run` starts one for you")
    else:
        rows = list(map(_framework_row, listing))
        print_table(rows, elastic=("NAME", "ROLE"), optional=("BORROWED",))


@commands.command()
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


def _framework_row(framework: FrameworkInfo) -> Row:
    return {
        "ID": framework.id,
        "NAME": framework.name,
        "ROLE": framework.role,
        "STATE": framework.state,
        "WEIGHT": f"{framework.weight:g}",
        "SHARE": f"{framework.dominant_share:.1%}",
        "CPUS": amount_in(framework.allocated, "cpus"),
        "MEM": amount_in(framework.allocated, "mem"),
        "BORROWED": cell_amounts(framework.borrowed),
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
    cpus, mem = amount_in(tally.amounts, "cpus"), amount_in(tally.amounts, "mem")
    return f"{tally.count}x: {cpus} cpus, {mem}; {duration(time.time() - tally.last_at)} ago"
