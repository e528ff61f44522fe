"""`offerd roles` and `offerd roles set`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offerd.cli.connect import connect
from offerd.cli.options import ConnectionFlag, JsonFlag
from offerd.cli.table import Row, print_table
from offerd.cli.text import cell_amounts, print_json, say, time_limit
from offerd.errors import Invalid, suggest

if TYPE_CHECKING:
    from offerd.views import ChildDefaults, RoleInfo

commands = typer.Typer()
group = typer.Typer()
commands.add_typer(group, name="roles")


def _own(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def _for_children(metavar: str, help: str) -> Any:
    panel = "For each child that does not set its own"
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel)


@group.callback(invoke_without_command=True)
def roles(
    context: typer.Context, as_json: JsonFlag = False, connection: ConnectionFlag = None
) -> None:
    """Show the tree of roles: what each holds, is guaranteed and is limited to."""
    if context.invoked_subcommand:
        context.obj = (as_json, connection)
        return
    with connect(connection) as client:
        listing = client.roles()
    if as_json:
        print_json(listing)
    elif not listing:
        say("no roles yet; declare one with `offerd roles set NAME --weight 2`")
    else:
        _print_roles(listing, as_tree=True)


@group.command("set")
def set_role(
    context: typer.Context,
    role: Annotated[str, typer.Argument(metavar="ROLE", help="Such as eng, or eng/ml.")],
    weight: Annotated[str | None, _own("N", "Its share beside its siblings'. Default: 1.")] = None,
    guarantee: Annotated[
        list[str] | None, _own("AMOUNTS", "Kept free for it, as in 'cpus:4;mem:8G'.")
    ] = None,
    limit: Annotated[
        list[str] | None, _own("AMOUNTS", "The most that it and its descendants may hold.")
    ] = None,
    time_limit: Annotated[
        str | None, _own("DURATION", "For tasks that name none, as in 2h.")
    ] = None,
    max_time_limit: Annotated[
        str | None, _own("DURATION", "The longest that a task may run.")
    ] = None,
    borrow: Annotated[
        bool | None, _own("", "Run its work beyond the limit as revocable. Default: no.")
    ] = None,
    children_weight: Annotated[str | None, _for_children("N", "As --weight.")] = None,
    children_limit: Annotated[list[str] | None, _for_children("AMOUNTS", "As --limit.")] = None,
    children_time_limit: Annotated[
        str | None, _for_children("DURATION", "As --time-limit.")
    ] = None,
    children_max_time_limit: Annotated[
        str | None, _for_children("DURATION", "As --max-time-limit.")
    ] = None,
    children_borrow: Annotated[bool | None, _for_children("", "As --borrow.")] = None,
    unset: Annotated[
        list[str] | None, _own("SETTING", "Remove one, such as limit. Repeatable.")
    ] = None,
    as_json: JsonFlag = False,
    connection: ConnectionFlag = None,
) -> None:
    """Change a role's policy, at once and for good. What is not named stays as it is."""
    settings = {
        "weight": weight,
        "guarantee": guarantee and ";".join(guarantee),
        "limit": limit and ";".join(limit),
        "time_limit": time_limit,
        "max_time_limit": max_time_limit,
        "borrow": borrow,
        "children_weight": children_weight,
        "children_limit": children_limit and ";".join(children_limit),
        "children_time_limit": children_time_limit,
        "children_max_time_limit": children_max_time_limit,
        "children_borrow": children_borrow,
    }
    changes = _changes(settings, unset or ())
    group_json, group_connection = context.obj  # These flags may come before `set`, too.
    with connect(connection or group_connection) as client:
        changed = client.set_role(role, **changes)
    if as_json or group_json:
        print_json(changed)
    else:
        _print_roles([changed.role], as_tree=False)
    for warning in changed.warnings:
        say(f"warning: {warning}")


def _changes(settings: dict[str, Any], unset: Iterable[str]) -> dict[str, Any]:
    changes = {key: value for key, value in settings.items() if value is not None}
    keys = {key.replace("_", "-"): key for key in settings}
    for name in unset:
        key = keys.get(name.replace("_", "-").replace(".", "-"))
        if key is None:
            hint = suggest(name, keys) or f"; the settings are {', '.join(keys)}"
            raise Invalid(f"a role has no setting {name!r}{hint}")
        if settings[key] is not None:
            raise Invalid(f"{name} is both set and unset")
        changes[key] = None
    if not changes:
        raise Invalid("nothing to change: give --weight, --limit or another flag from --help")
    return changes


def _print_roles(listing: Iterable[RoleInfo], as_tree: bool) -> None:
    rows = [row for role in listing for row in _rows(role, as_tree)]
    print_table(rows, optional=("RESERVED", "TIME-LIMIT", "MAX-TIME", "BORROWS", "BORROWED"))


def _rows(role: RoleInfo, as_tree: bool) -> Iterator[Row]:
    indent = "  " * role.name.count("/") if as_tree else ""
    yield {
        "ROLE": indent + role.name,
        "SHARE": f"{role.dominant_share:.1%}",
        "WEIGHT": None,
        "HELD": cell_amounts(role.held),
        "BORROWED": cell_amounts(role.borrowed),
        "GUARANTEE": cell_amounts(role.guarantee),
        "LIMIT": None,
        "RESERVED": cell_amounts(role.reserved),
    } | _inheritable(role)
    if any((defaults := _inheritable(role.children)).values()):
        yield {"ROLE": f"{indent}  (each child)"} | defaults


def _inheritable(policy: RoleInfo | ChildDefaults) -> Row:
    return {
        "WEIGHT": policy.weight and f"{policy.weight:g}",
        "LIMIT": cell_amounts(policy.limit),
        "BORROWS": "yes" if policy.borrow else None,
        "TIME-LIMIT": time_limit(policy.time_limit_seconds),
        "MAX-TIME": time_limit(policy.max_time_limit_seconds),
    }
