"""What is stored about access. As with the core's records, a change here changes the format."""

from dataclasses import dataclass
from enum import StrEnum
from hashlib import sha256


class Kind(StrEnum):
    OPERATOR = "operator"
    USER = "user"
    AGENT = "agent"


@dataclass(frozen=True, slots=True)
class Principal:
    id: str  # Its name.
    kind: Kind
    token_hash: str  # Empty: it was removed, and is kept for its `unix_user`.
    roles: tuple[str, ...] = ()
    unix_user: str = ""
    built_in: bool = False  # Its token lies in a master's data directory.


@dataclass(frozen=True, slots=True)
class AuditEntry:
    serial: int
    at_ms: int
    principal: str
    peer: str
    action: str
    subject: str
    details: str

    @property
    def id(self) -> str:
        return f"{self.serial:012}"


def hash_secret(secret: str) -> str:
    """Secrets are long and random, so they need neither salt nor a slow hash."""
    return sha256(secret.encode(errors="replace")).hexdigest()
