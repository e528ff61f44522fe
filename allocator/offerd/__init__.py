"""Share hosts among frameworks by safe, fair resource offers.

The names in `__all__`, here and in `offerd.views`, are the public API; every other module is
private. They load on first use, so importing any part of offerd costs only that part.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offerd import views
    from offerd.client.blocking import Client
    from offerd.client.command import CommandLike
    from offerd.client.events import DrainNotice, Event, GangOffer, Offer, Refusal, Rescind, Update
    from offerd.client.framework import Framework, OffersLike
    from offerd.client.job_file import read_job
    from offerd.client.job_spec import JobOptions, JobSpec
    from offerd.client.options import TaskOptions
    from offerd.client.role_changes import RoleChanges
    from offerd.client.rules import Duration, RuleOptions, Texts
    from offerd.client.shape import Amount, ResourcesLike
    from offerd.client.tasks import Gang, Task, TaskSpec
    from offerd.connection import Connection
    from offerd.core.command import Command
    from offerd.core.resources import Resources, parse_resources
    from offerd.core.status import Status, TaskState, Usage
    from offerd.errors import (
        Conflict,
        Forbidden,
        Invalid,
        NotFound,
        OfferdError,
        OverLimit,
        Unauthenticated,
        Unreachable,
    )
    from offerd.masters import ConnectionLike

__all__ = [
    "Amount",
    "Client",
    "Command",
    "CommandLike",
    "Conflict",
    "Connection",
    "ConnectionLike",
    "DrainNotice",
    "Duration",
    "Event",
    "Forbidden",
    "Framework",
    "Gang",
    "GangOffer",
    "Invalid",
    "JobOptions",
    "JobSpec",
    "NotFound",
    "Offer",
    "OfferdError",
    "OffersLike",
    "OverLimit",
    "Refusal",
    "Rescind",
    "Resources",
    "ResourcesLike",
    "RoleChanges",
    "RuleOptions",
    "Status",
    "Task",
    "TaskOptions",
    "TaskSpec",
    "TaskState",
    "Texts",
    "Unauthenticated",
    "Unreachable",
    "Update",
    "Usage",
    "parse_resources",
    "read_job",
    "views",
]

# Searched in order, the lightest first.
_MODULES = (
    "errors",
    "core.status",
    "core.command",
    "core.resources",
    "connection",
    "masters",
    "client.command",
    "client.shape",
    "client.rules",
    "client.role_changes",
    "client.job_spec",
    "client.job_file",
    "client.tasks",
    "client.events",
    "client.framework",
    "client.blocking",
)

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "views":
            return import_module("offerd.views")
        if name in __all__:
            for module in _MODULES:
                if value := getattr(import_module(f"offerd.{module}"), name, None):
                    globals()[name] = value
                    return value
        raise AttributeError(f"module 'offerd' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
