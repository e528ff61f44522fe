"""`connection.toml`: where the masters are, and the token that they want."""

from __future__ import annotations

import os
import tempfile
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import tomli_w

from offerd.errors import Invalid, NotFound, suggest
from offerd.tomlfile import read_toml

FILE_NAME = "connection.toml"


def dev_data_dir() -> Path:
    """Where a plain `offerd dev` keeps its state."""
    return _user_dir("XDG_STATE_HOME", ".local/state") / "dev"


def _user_dir(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "offerd"


@dataclass(frozen=True, slots=True)
class Connection:
    masters: tuple[str, ...]
    token: str = field(repr=False)
    http: str = ""

    @staticmethod
    def find(path: str | os.PathLike[str] | None = None) -> Connection:
        """Read `path`, else $OFFERD_CONNECTION, else the user's own file, else `offerd dev`'s."""
        if named := path or os.environ.get("OFFERD_CONNECTION"):
            return Connection.read(Path(named))
        own = _user_dir("XDG_CONFIG_HOME", ".config") / FILE_NAME
        for candidate in (own, dev_data_dir() / FILE_NAME):
            if candidate.exists():
                return Connection.read(candidate)
        raise NotFound(
            "no cluster is known: start one with `offerd dev`, or name a master's "
            f"{FILE_NAME} with --connection or OFFERD_CONNECTION, or copy it to {own}"
        )

    @staticmethod
    def read(path: Path) -> Connection:
        document = read_toml(path)
        known = [each.name for each in fields(Connection)]
        for key in document:
            if key not in known:
                raise Invalid(f"{path}: unknown key {key!r}{suggest(key, known)}")
        match document:
            case {"masters": [*masters], "token": str(token)} if (
                masters
                and all(isinstance(master, str) for master in masters)
                and token.isascii()
                and token.isprintable()
            ):
                masters = [master.strip() for master in masters]
                return Connection(tuple(masters), token.strip(), str(document.get("http", "")))
        raise Invalid(f'{path} needs masters = ["HOST:PORT"] and token = "..." in plain ASCII')

    def write(self, path: Path) -> None:
        """Write with mode 0600, and all at once: scripts wait for this file to appear."""
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            tomli_w.dump(asdict(self), file)
        Path(file.name).replace(path)
