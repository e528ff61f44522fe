"""Which agents could go, and who used what."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from offerd.v1 import operator_pb2 as pb
from offerd.views.values import Amounts, optional, tidy


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether the cluster needs one agent."""

    agent: str
    removable: bool
    unneeded_since_at: float | None
    moves: Mapping[str, str]  # The agent where each of its firm tasks would land, by task.
    revocable_tasks: int  # These would wait for lent room.
    reason: str  # Why it stays.
    message: str


def decode_verdict(message: pb.Verdict) -> Verdict:
    return Verdict(
        agent=message.agent,
        removable=message.removable,
        unneeded_since_at=optional(message, "unneeded_since_at"),
        moves=dict(sorted(message.moves.items())),
        revocable_tasks=message.revocable_tasks,
        reason=message.reason,
        message=message.message,
    )


@dataclass(frozen=True, slots=True)
class ScaleDownAdvice:
    removable: tuple[str, ...]  # These can all go together, and so can any part of them.
    agents: tuple[Verdict, ...]


@dataclass(frozen=True, slots=True)
class UsageRow:
    """One user's resource-hours in one role."""

    role: str
    user: str
    booked: Amounts
    borrowed: Amounts  # By revocable tasks. It is no part of `booked`.
    used: Amounts  # As measured, by both kinds.
    tasks: int  # Launches that ended.


def decode_usage_row(message: pb.UsageRow) -> UsageRow:
    booked, borrowed, used = map(tidy, (message.booked, message.borrowed, message.used))
    return UsageRow(message.role, message.user, booked, borrowed, used, message.tasks)


@dataclass(frozen=True, slots=True)
class UsageReport:
    since_at: float  # The start of the hour, or of the day, in which the span asked for begins.
    rows: tuple[UsageRow, ...]
