"""Roles change."""

from offerd.core.events import RoleSet
from offerd.core.resources import to_milli
from offerd.core.state import State


def set_role(state: State, event: RoleSet) -> None:
    state.sorter.set_role_weight(event.role.name, to_milli("weight", event.role.weight))
