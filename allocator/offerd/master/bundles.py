"""The directories that jobs ship. They are stored, so that a queued job outlives a master."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from pydantic import ConfigDict, with_config

from offerd.core.state import State
from offerd.errors import NotFound, OverLimit

_PIECE_BYTES = 2**19  # One commit of a whole bundle would stall the master, and cost it its lease.
_UNCLAIMED_MS = 600_000  # An upload waits this long for its job.


@with_config(ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
@dataclass(frozen=True, slots=True)
class Piece:
    digest: str
    principal: str  # Knowing a hash gives nobody another's files.
    offset: int
    data: bytes
    size: int  # Of the whole bundle.
    sent_ms: int

    @property
    def id(self) -> str:
        return f"{self.digest}/{self.offset}/{self.principal}"


@dataclass(slots=True)
class _Bundle:
    size: int
    sent_ms: int
    pieces: dict[int, Piece] = field(default_factory=dict)  # By offset.


class Bundles:
    def __init__(self, records: Iterable[object], store: Callable[[Piece, bool], None]) -> None:
        self._all: dict[tuple[str, str], _Bundle] = {}
        self._store = store
        for piece in records:
            if isinstance(piece, Piece):
                self._add(piece)

    def get(self, digest: str, principal: str) -> list[bytes]:
        bundle = self._all.get((digest, principal))
        data = [bundle.pieces[offset].data for offset in sorted(bundle.pieces)] if bundle else []
        if bundle is None or sum(map(len, data)) != bundle.size:
            raise NotFound("the directory that the job ships is no longer kept; submit it again")
        return data

    def put(
        self, state: State, digest: str, data: bytes, principal: str, now_ms: int
    ) -> Iterator[None]:
        """Store it a piece at a time. The caller waits for a commit at each step."""
        if (digest, principal) not in self._all:
            self._make_room(state, principal, len(data))
        bundle = self._all.setdefault((digest, principal), _Bundle(len(data), now_ms))
        bundle.sent_ms = now_ms
        for offset in range(0, len(data), _PIECE_BYTES):
            if offset not in bundle.pieces:
                part = data[offset : offset + _PIECE_BYTES]
                self._add(piece := Piece(digest, principal, offset, part, len(data), now_ms))
                self._store(piece, True)
                yield

    def collect(self, state: State, now_ms: int) -> None:
        named = {(job.bundle, job.principal) for job in state.jobs.values()} if self._all else ()
        for key, bundle in list(self._all.items()):
            if key not in named and now_ms - bundle.sent_ms > _UNCLAIMED_MS:
                self._drop(key)

    def _add(self, piece: Piece) -> None:
        key = piece.digest, piece.principal
        self._all.setdefault(key, _Bundle(piece.size, piece.sent_ms)).pieces[piece.offset] = piece

    def _drop(self, key: tuple[str, str]) -> None:
        for piece in self._all.pop(key).pieces.values():
            self._store(piece, False)

    def _make_room(self, state: State, principal: str, size: int) -> None:
        """Those that only a rerun would need give way, the oldest first."""
        most_mib = state.settings.limits.shipped_mib
        needed = {job.bundle for job in state.jobs.values() if job.ended_ms is None}
        own = {digest: each for (digest, owner), each in self._all.items() if owner == principal}
        excess = size + sum(each.size for each in own.values()) - most_mib * 2**20
        spare = sorted(own.keys() - needed, key=lambda digest: own[digest].sent_ms)
        if excess > sum(own[digest].size for digest in spare):
            raise OverLimit(
                f"your open jobs would ship more than {most_mib:g} MiB in all, which is the limit "
                "(limits.shipped_size)"
            )
        for digest in spare:
            if excess > 0:
                excess -= own[digest].size
                self._drop((digest, principal))
