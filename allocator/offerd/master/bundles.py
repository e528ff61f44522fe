"""The directories that jobs ship. They are stored, so that a queued job outlives a master."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from hashlib import sha256

from pydantic import ConfigDict, with_config

from offerd.bundle import MAX_PACKED_BYTES
from offerd.core.state import State
from offerd.errors import NotFound, OverLimit

MAX_BUNDLE_BYTES = MAX_PACKED_BYTES
_UNCLAIMED_MS = 600_000  # An upload waits this long for its job.


@with_config(ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
@dataclass(frozen=True, slots=True)
class Bundle:
    digest: str
    principal: str  # Knowing a hash gives nobody another's files.
    data: bytes
    sent_ms: int

    @property
    def id(self) -> str:
        return f"{self.digest}/{self.principal}"


class Bundles:
    def __init__(self, records: Iterable[object], store: Callable[[Bundle, bool], None]) -> None:
        self._all = {(b.digest, b.principal): b for b in records if isinstance(b, Bundle)}
        self._store = store

    def get(self, digest: str, principal: str) -> Bundle:
        if (digest, principal) not in self._all:
            raise NotFound("the directory that the job ships is no longer kept; submit it again")
        return self._all[digest, principal]

    def put(self, state: State, data: bytes, principal: str, now_ms: int) -> str:
        digest = sha256(data).hexdigest()
        if known := self._all.get((digest, principal)):
            self._all[digest, principal] = replace(known, sent_ms=now_ms)
        else:
            self._make_room(state, principal, len(data))
            self._all[digest, principal] = bundle = Bundle(digest, principal, data, now_ms)
            self._store(bundle, True)
        return digest

    def collect(self, state: State, now_ms: int) -> None:
        named = {(job.bundle, job.principal) for job in state.jobs.values()} if self._all else ()
        for key, bundle in list(self._all.items()):
            if key not in named and now_ms - bundle.sent_ms > _UNCLAIMED_MS:
                self._store(self._all.pop(key), False)

    def _make_room(self, state: State, principal: str, size: int) -> None:
        """Those that only a rerun would need give way, the oldest first."""
        most_mib = state.settings.limits.shipped_mib
        needed = {job.bundle for job in state.jobs.values() if job.ended_ms is None}
        own = sorted(
            (b for b in self._all.values() if b.principal == principal), key=lambda b: b.sent_ms
        )
        excess = size + sum(len(each.data) for each in own) - most_mib * 2**20
        spare = [each for each in own if each.digest not in needed]
        if excess > sum(len(each.data) for each in spare):
            raise OverLimit(
                f"your open jobs would ship more than {most_mib} MiB in all, which is the limit "
                "(limits.shipped_mib)"
            )
        for bundle in spare:
            if excess > 0:
                excess -= len(bundle.data)
                self._store(self._all.pop((bundle.digest, principal)), False)
