"""Who has a token, and what operators have changed."""

from __future__ import annotations

from dataclasses import dataclass

from offerd.connection import Connection
from offerd.v1 import access_pb2 as pb


@dataclass(frozen=True, slots=True)
class UserInfo:
    name: str
    kind: str  # "user", "operator" or "agent".
    roles: tuple[str, ...]
    unix_user: str | None
    built_in: bool  # Its token lies in a master's data directory.


def decode_user(message: pb.Principal) -> UserInfo:
    roles, unix_user = tuple(message.roles), message.unix_user or None
    return UserInfo(message.name, message.kind, roles, unix_user, message.built_in)


@dataclass(frozen=True, slots=True)
class Grant:
    user: UserInfo
    connection: Connection | None  # With a new token, of which the master keeps only a hash.


@dataclass(frozen=True, slots=True)
class RemovedUser:
    """What a user leaves behind."""

    name: str
    open_jobs: int
    frameworks: int


@dataclass(frozen=True, slots=True)
class AuditEntry:
    at: float
    principal: str
    peer: str
    action: str
    subject: str
    details: str


def decode_audit_entry(entry: pb.AuditEntry) -> AuditEntry:
    return AuditEntry(
        entry.at, entry.principal, entry.peer, entry.action, entry.subject, entry.details
    )
