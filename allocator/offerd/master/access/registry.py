"""The principals, and the log of what operators have changed."""

import asyncio
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from offerd.core.handlers.frameworks import MAX_ROLES
from offerd.core.names import check_name, check_role
from offerd.errors import (
    Conflict,
    Invalid,
    NotFound,
    OfferdError,
    Unauthenticated,
    Unreachable,
    suggest,
)
from offerd.master.access.records import AuditEntry, Kind, Principal, hash_secret

KEPT_AUDIT_ENTRIES = 100_000
WRONG_TOKEN = (
    "the master does not accept this token: it was withdrawn, or the connection.toml is old"
)

_UNIX_USER = re.compile(r"\w[\w.@$-]{0,199}")

Stored = Principal | AuditEntry


def new_token() -> str:
    return secrets.token_urlsafe(32)


class Registry:
    def __init__(self, records: Iterable[object], store: Callable[[Stored, bool], None]) -> None:
        """`store` adds a record to the next commit: to keep it (True), or to delete it."""
        records = list(records)
        stored = [each for each in records if isinstance(each, Principal)]
        self.principals = {each.id: each for each in stored if each.token_hash}
        self.removed = {each.id: each for each in stored if not each.token_hash}
        entries = (each for each in records if isinstance(each, AuditEntry))
        self.audit = deque(sorted(entries, key=lambda entry: entry.serial))
        self._store = store
        self._by_hash: dict[str, Principal] = {}
        self._calls: dict[asyncio.Task[object], Principal | OfferdError] = {}
        self._index()

    def identify(self, token: str) -> Principal:
        if principal := self._by_hash.get(hash_secret(token)):
            return principal
        raise Unauthenticated(WRONG_TOKEN)

    def named(self, name: str) -> Principal:
        if name not in self.principals:
            raise NotFound(f"no user is named {name!r}{suggest(name, self.principals)}")
        return self.principals[name]

    def unix_user_of(self, name: str) -> str:
        principal = self.principals.get(name) or self.removed.get(name)
        return principal.unix_user if principal else ""

    def add(self, principal: Principal) -> None:
        if principal.id in self.principals:
            raise Conflict(f"{principal.id!r} exists already; `offerd users set` changes it")
        self.put(principal)

    def put(self, principal: Principal) -> None:
        _check(principal)
        self.principals[principal.id] = principal
        self.removed.pop(principal.id, None)
        self._store(principal, True)
        self._index()

    def remove(self, principal: Principal) -> None:
        """The work that it leaves must not run as `nobody`, whose tasks can read each other."""
        del self.principals[principal.id]
        remains = replace(principal, token_hash="")
        if remains.unix_user:
            self.removed[remains.id] = remains
        self._store(remains, bool(remains.unix_user))
        self._index()

    def log(self, at_ms: int, principal: str, peer: str, *what: str) -> None:
        serial = self.audit[-1].serial + 1 if self.audit else 1
        self.audit.append(entry := AuditEntry(serial, at_ms, principal, peer, *what))
        self._store(entry, True)
        if len(self.audit) > KEPT_AUDIT_ENTRIES:
            self._store(self.audit.popleft(), False)

    @contextmanager
    def serving(self, principal: Principal) -> Iterator[None]:
        """Run a call, which a change to its principal interrupts."""
        task = asyncio.current_task()
        assert task
        self._calls[task] = principal
        try:
            yield
        except asyncio.CancelledError:
            if not isinstance(cause := self._calls[task], OfferdError):
                raise
            task.uncancel()
            raise cause from None
        finally:
            del self._calls[task]

    def interrupt_all(self, cause: OfferdError) -> None:
        for task in list(self._calls):
            self._interrupt(task, cause)

    def _interrupt(self, task: asyncio.Task[object], cause: OfferdError) -> None:
        if isinstance(self._calls[task], Principal) and task is not asyncio.current_task():
            self._calls[task] = cause
            task.cancel()

    def _index(self) -> None:
        self._by_hash = {each.token_hash: each for each in self.principals.values()}
        for task, caller in list(self._calls.items()):
            if isinstance(caller, Principal) and self.principals.get(caller.id) != caller:
                self._interrupt(task, Unreachable(f"the rights of {caller.id} have changed"))


def _check(principal: Principal) -> None:
    check_name("name", principal.id)
    if principal.kind is Kind.USER and "/" in principal.id:
        raise Invalid(f"a user's name has no '/', unlike {principal.id!r}; a group is a --role")
    if (principal.kind is Kind.USER) != bool(principal.roles):
        raise Invalid("a user needs a role, and operators and agents take none")
    if len(principal.roles) > MAX_ROLES:
        raise Invalid(f"a user has at most {MAX_ROLES} roles")
    for role in principal.roles:
        check_role(role)
    if principal.unix_user and not _UNIX_USER.fullmatch(principal.unix_user):
        raise Invalid(f"{principal.unix_user[:200]!r} is not the name of a Unix user")
    if principal.unix_user in ("root", "0"):
        raise Invalid("no user's tasks may run as root; only an agent's --task-user root allows it")
