"""Roles are declared in the settings, and changed while the cluster runs."""

from collections.abc import Iterable

from offerd.core.books.records import RoleChange
from offerd.core.effects import Forget, Save
from offerd.core.events import RoleSet
from offerd.core.handlers import offers
from offerd.core.names import lineage
from offerd.core.policy.quota import Quota
from offerd.core.policy.roles import Roles
from offerd.core.state import State


def start(state: State, stored: Iterable[RoleChange]) -> None:
    """A change outlives restarts, until the role's own entry in the settings is edited."""
    declared = {role.name: role for role in state.settings.roles}
    for change in stored:
        if change.instead_of == declared.get(change.id):
            declared[change.id] = change.role
        else:
            state.emit(Forget(change))
    _adopt(state, Roles(declared.values()))


def set_role(state: State, event: RoleSet) -> None:
    role = event.role
    _adopt(state, Roles((state.quota.roles.declared | {role.name: role}).values()))
    configured = next((each for each in state.settings.roles if each.name == role.name), None)
    state.emit(Save(RoleChange(role, configured)))


def _adopt(state: State, roles: Roles) -> None:
    state.quota = Quota(roles, state.agents)
    for role in {role for framework in state.frameworks.values() for role in framework.seats}:
        weigh(state, role)
    for framework in state.frameworks.values():
        for request in framework.requests.values():
            offers.queue(state, framework, request)  # Its role may have begun to borrow, or ceased.
    state.all_gained = True


def weigh(state: State, role: str) -> None:
    for each in lineage(role):
        for sorter in state.sorters:
            sorter.set_role_weight(each, state.quota.roles.policy(each).weight_milli)
