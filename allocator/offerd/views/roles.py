"""What roles are promised, and what they hold."""

from __future__ import annotations

from dataclasses import dataclass

from offerd.v1 import operator_pb2 as pb
from offerd.views.values import Amounts, optional, tidy


@dataclass(frozen=True, slots=True)
class ChildDefaults:
    """For each direct child of a role that does not set its own."""

    weight: float | None
    limit: Amounts
    time_limit_seconds: float | None
    max_time_limit_seconds: float | None
    borrow: bool | None


def decode_child_defaults(message: pb.RolePolicy) -> ChildDefaults:
    return ChildDefaults(
        weight=optional(message, "weight"),
        limit=tidy(message.limit),
        time_limit_seconds=optional(message, "time_limit_seconds"),
        max_time_limit_seconds=optional(message, "max_time_limit_seconds"),
        borrow=message.borrow if message.HasField("borrow") else None,
    )


@dataclass(frozen=True, slots=True)
class RoleInfo:
    """A role's policy as it is in force. Amounts cover its whole subtree."""

    name: str
    weight: float
    dominant_share: float
    held: Amounts  # By tasks and offers.
    guarantee: Amounts
    limit: Amounts
    reserved: Amounts
    time_limit_seconds: float | None
    max_time_limit_seconds: float | None
    children: ChildDefaults
    frameworks: int  # In this very role.
    borrow: bool  # Whether work beyond its limit runs as revocable.
    borrowed: Amounts  # By revocable tasks and offers, which count toward no share or limit.


def decode_role(message: pb.Role) -> RoleInfo:
    policy = message.policy
    return RoleInfo(
        name=message.name,
        weight=policy.weight,
        dominant_share=message.dominant_share,
        held=tidy(message.held),
        guarantee=tidy(policy.guarantee),
        limit=tidy(policy.limit),
        reserved=tidy(message.reserved),
        time_limit_seconds=optional(policy, "time_limit_seconds"),
        max_time_limit_seconds=optional(policy, "max_time_limit_seconds"),
        children=decode_child_defaults(policy.children),
        frameworks=message.frameworks,
        borrow=policy.borrow,
        borrowed=tidy(message.borrowed),
    )


@dataclass(frozen=True, slots=True)
class ChangedRole:
    role: RoleInfo
    warnings: tuple[str, ...]
