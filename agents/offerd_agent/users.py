"""Which Unix user runs a task."""

import os
import pwd
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from offerd.errors import Invalid, suggest

FALLBACK_USER = "nobody"
_CACHE_SECONDS = 10  # A look-up may go to a directory server, and tasks start by the thousand.


class Account(NamedTuple):
    name: str
    home: str
    uid: int
    gid: int
    groups: tuple[int, ...]


class TaskUsers:
    def __init__(self, task_user: str) -> None:
        """`task_user` is a name or a number, or empty."""
        self._named = task_user = task_user.strip()
        own_uid = os.geteuid()
        if not task_user:
            self.switches = own_uid == 0
            return
        try:
            self.switches = task_user != str(own_uid) and _find(task_user).uid != own_uid
        except Invalid as error:
            names = (entry.pw_name for entry in pwd.getpwall())
            raise Invalid(f"--task-user: {error}{suggest(task_user, names)}") from None
        if self.switches and own_uid != 0:
            raise Invalid(f"--task-user {task_user} needs an agent that runs as root")

    def choose(self, mapped: str) -> Account | None:
        """`mapped` is the master's word. None: the agent's own user."""
        if not self.switches:
            return None
        account = _find(self._named or mapped or FALLBACK_USER)
        if account.uid == 0:
            raise Invalid(
                f"the Unix user {account.name!r} has id 0; "
                "only an agent with --task-user root runs tasks as root"
            )
        return account


def login_environment(account: Account | None) -> dict[str, str]:
    path = {"PATH": os.environ.get("PATH") or os.defpath}
    if account:
        return path | {"HOME": account.home, "USER": account.name}
    login = {"HOME": "/", "USER": str(os.getuid())}
    with suppress(Invalid):  # A container may run as a user who has no name.
        own = _find(str(os.getuid()))
        login = {"HOME": own.home, "USER": own.name}
    return path | {name: os.environ.get(name) or default for name, default in login.items()}


def _find(user: str) -> Account:
    if account := _look_up(user, time.monotonic() // _CACHE_SECONDS):
        return account
    raise Invalid(f"the host has no Unix user {user[:80]!r}")


@lru_cache(maxsize=1024)
def _look_up(user: str, _period: float) -> Account | None:
    try:
        entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, ValueError):
        return None
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, entry.pw_dir, entry.pw_uid, entry.pw_gid, groups)
