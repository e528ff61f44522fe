"""Share hosts among frameworks by safe, fair resource offers.

The SDK's names load on first use, so importing any part of offerd costs only that part.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offerd.client.blocking import Client
    from offerd.client.events import DrainNotice, Event, GangOffer, Offer, Refusal, Rescind, Update
    from offerd.client.framework import Framework
    from offerd.client.job_file import read_job
    from offerd.client.job_spec import JobSpec
    from offerd.client.rules import RuleOptions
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

__all__ = [
    "Client",
    "Command",
    "Conflict",
    "Connection",
    "DrainNotice",
    "Event",
    "Forbidden",
    "Framework",
    "Gang",
    "GangOffer",
    "Invalid",
    "JobSpec",
    "NotFound",
    "Offer",
    "OfferdError",
    "OverLimit",
    "Refusal",
    "Rescind",
    "Resources",
    "RuleOptions",
    "Status",
    "Task",
    "TaskSpec",
    "TaskState",
    "Unauthenticated",
    "Unreachable",
    "Update",
    "Usage",
    "parse_resources",
    "read_job",
]

# Searched in order, the lightest first.
_MODULES = (
    "errors",
    "core.status",
    "core.command",
    "core.resources",
    "connection",
    "client.rules",
    "client.job_file",
    "client.tasks",
    "client.events",
    "client.framework",
    "client.blocking",
)

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in _MODULES:
                if value := getattr(import_module(f"offerd.{module}"), name, None):
                    globals()[name] = value
                    return value
        raise AttributeError(f"module 'offerd' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
