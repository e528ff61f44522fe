"""The master's state on disk, in SQLite."""

import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from offerd.core.books.records import Record
from offerd.errors import Conflict, Invalid, OfferdError
from offerd.master import codec

FILE_NAME = "state.db"


class Store:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        with database:
            database.execute(
                "INSERT OR IGNORE INTO master VALUES (1, 0, ?)", [secrets.token_urlsafe(32)]
            )
            database.execute("UPDATE master SET epoch = epoch + 1")
        epoch, token = database.execute("SELECT epoch, token FROM master").fetchone()
        self.epoch: int = epoch
        self.token: str = token

    def load(self) -> list[Record]:
        return [codec.decode(*row) for row in self._database.execute("SELECT * FROM records")]

    def commit(self, changes: Mapping[str, Record | None]) -> None:
        """Write all of `changes` durably, or none. A key that maps to None is deleted."""
        saved = [(key, codec.encode(record)) for key, record in changes.items() if record]
        deleted = [(key,) for key, record in changes.items() if not record]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?)", saved)
            self._database.executemany("DELETE FROM records WHERE key = ?", deleted)


@contextmanager
def open_store(data_dir: Path) -> Iterator[Store]:
    path = data_dir / FILE_NAME
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)  # It holds the token, and the environments of jobs.
        database = sqlite3.connect(path, timeout=0)
    except (OSError, sqlite3.Error) as error:
        raise Invalid(f"cannot use {data_dir} as the data directory: {error}") from None
    with closing(database):
        yield _prepare(database, path)


def _prepare(database: sqlite3.Connection, path: Path) -> Store:
    try:
        # Exclusive: the lock is held from the first write until the process ends.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > codec.FORMAT_VERSION:
            raise Invalid(
                f"{path} has format {version}, and this offerd reads up to "
                f"{codec.FORMAT_VERSION}; upgrade offerd"
            )
        database.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            PRAGMA user_version = {codec.FORMAT_VERSION};
            CREATE TABLE IF NOT EXISTS master (id INTEGER PRIMARY KEY, epoch INTEGER, token TEXT);
            CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, value BLOB);
        """)
        return Store(database)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise Conflict(f"another master is using {path.parent}") from None
        raise OfferdError(f"cannot open {path}: {error}") from None
