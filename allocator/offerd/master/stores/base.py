"""What a master needs of its store."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from offerd.master.access.records import Principal


@dataclass(frozen=True, slots=True)
class Member:
    """A master that is running."""

    id: str
    address: str
    principals: tuple[Principal, ...]  # For the tokens in its own connection files.
    mesos: str = ""  # Its address for the Mesos API, if it serves that.


class Store(Protocol):
    """Keys and values that only the leader may change.

    A method raises `Unreachable` for trouble that may pass, and `Invalid` for any that will not.
    """

    news: asyncio.Event  # Set when the members or the leader change, or the lead may be lost.

    @property
    def members(self) -> Sequence[Member]:
        """As last seen: the leader first, if there is one."""

    @property
    def leader(self) -> Member | None: ...

    async def lead(self) -> None:
        """Return once this master leads."""

    def check_lead(self) -> None:
        """Raise `Unreachable` unless it is certain that no other master has taken over."""

    async def resign(self) -> None:
        """Let another master lead. This never fails."""

    async def load(self) -> dict[str, bytes]:
        """All keys, as some commit left them. Anyone may ask."""

    async def read(self, key: str) -> bytes | None:
        """One small value, which may lag. Anyone may ask."""

    async def commit(self, changes: Mapping[str, bytes | None]) -> None:
        """Write all of `changes` durably, or none, whatever their size. None deletes a key.

        After `Unreachable` it is unknown which happened: resign, lead again and load.
        """
