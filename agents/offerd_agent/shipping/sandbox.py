"""Lists and reads a sandbox's files, while its task may be changing them on purpose.

Each step is one name, opened from its directory's descriptor without following a link, and
judged only once it is open.
"""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import count

from offerd.bundle import MAX_DEPTH, is_plain_path
from offerd.errors import Invalid
from offerd.v1.agent_pb2 import FileChunk, FileEntry
from offerd_agent.retention import COLLECTED

CHUNK_BYTES = 512 * 1024
MAX_LISTED = 10_000
_MAX_LISTING_BYTES = 4 * 2**20
_MAX_STEPS = 2_000_000  # Names looked at, times the patterns that each is held against.
_MAX_OFFSET = 2**62
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_ADVICE = "name fewer, or have the task put them in one archive"

_Rest = tuple[str, ...]  # The parts of a pattern that have yet to match. None left: everything.


def read_piece(sandbox: str, path: str, offset: int) -> FileChunk:
    if not is_plain_path(path):
        raise Invalid("the path does not lie within the sandbox")
    *directories, name = path.split("/")
    with ExitStack() as stack:
        at, owner = stack.enter_context(_enter(sandbox))
        for directory in directories:
            at = stack.enter_context(_open(at, directory, stat.S_IFDIR, owner))
        file = stack.enter_context(_open(at, name, stat.S_IFREG, owner))
        return FileChunk(data=os.pread(file, CHUNK_BYTES, min(offset, _MAX_OFFSET)))


def list_files(sandbox: str, patterns: Sequence[str]) -> FileChunk:
    """The listing has an error too if it lacks something that was asked for."""
    parsed = [tuple(part for part in each.split("/") if part not in ("", ".")) for each in patterns]
    listing, size_bytes = FileChunk(), 0
    with _enter(sandbox) as (root, owner):
        search = _Search(owner)
        for entry in search.walk(root, "", set(parsed)):
            listing.files.append(entry)
            size_bytes += entry.ByteSize()
            if len(listing.files) > MAX_LISTED or size_bytes > _MAX_LISTING_BYTES:
                raise Invalid(f"more than {MAX_LISTED:,} files match; {_ADVICE}")
    listing.files.sort(key=lambda entry: entry.path)
    named = ("/".join(parts) for parts in parsed if parts)
    absent = [each for each in named if each not in search.met and not set("*?[") & set(each)]
    troubles = [*search.troubles, *(f"nothing matches {each}" for each in absent)]
    listing.error = "; ".join(troubles[:3]) + ("; and more" if troubles[3:] else "")
    return listing


class _Search:
    def __init__(self, owner: int) -> None:
        self.met: set[str] = set()
        self.troubles: list[str] = []
        self._owner = owner
        self._steps = count()

    def walk(self, at: int, prefix: str, rests: set[_Rest]) -> Iterator[FileEntry]:
        with os.scandir(at) as entries:
            for entry in entries:
                if further := self._advance(rests, entry.name):
                    with suppress(FileNotFoundError):
                        found = entry.stat(follow_symlinks=False)
                        yield from self._visit(at, prefix, entry.name, found, further)

    def _visit(
        self, at: int, prefix: str, name: str, found: os.stat_result, rests: set[_Rest]
    ) -> Iterator[FileEntry]:
        is_directory, matches = stat.S_ISDIR(found.st_mode), () in rests
        if not (is_directory or matches):
            return
        path = os.fsencode(prefix + name).decode(errors="backslashreplace")
        if matches:
            self.met.add(path)
        if path != prefix + name:
            self.troubles.append(f"{path[:200]}: its name is not UTF-8")
        elif stat.S_ISREG(found.st_mode):
            yield FileEntry(path=path, size=found.st_size, executable=bool(found.st_mode & 0o100))
        elif not is_directory:
            self.met.discard(path)
        elif path.count("/") + 2 >= MAX_DEPTH:  # An array's index takes one level.
            self.troubles.append(f"{path[:200]}: it lies too deep")
        else:
            with ExitStack() as stack:
                try:
                    inner = stack.enter_context(_open(at, name, stat.S_IFDIR, self._owner))
                except OSError as error:
                    self.troubles.append(f"{path[:200]}: {error.strerror}")
                else:
                    yield from self.walk(inner, f"{path}/", rests)

    def _advance(self, rests: set[_Rest], name: str) -> set[_Rest]:
        further: set[_Rest] = set()
        for rest in rests:
            if next(self._steps) > _MAX_STEPS:
                raise Invalid(f"the patterns cover too many files; {_ADVICE}")
            while rest[:1] == ("**",):
                further.add(rest)
                rest = rest[1:]
            if not rest or name == rest[0] or fnmatchcase(name, rest[0]):
                further.add(rest[1:])
        return further


@contextmanager
def _enter(sandbox: str) -> Iterator[tuple[int, int]]:
    """Yield its descriptor, and the task's user."""
    try:
        descriptor = os.open(sandbox, _OPEN | os.O_DIRECTORY)
    except FileNotFoundError:
        raise Invalid(
            f"the agent has no sandbox for it: that was {COLLECTED}, or the task has not started"
        ) from None
    try:
        yield descriptor, os.fstat(descriptor).st_uid
    finally:
        os.close(descriptor)


@contextmanager
def _open(at: int, name: str, kind: int, owner: int) -> Iterator[int]:
    _check(os.lstat(name, dir_fd=at), kind, owner)  # Merely to open a device can do something.
    descriptor = os.open(name, _OPEN, dir_fd=at)
    try:
        _check(os.fstat(descriptor), kind, owner)
        yield descriptor
    finally:
        os.close(descriptor)


def _check(found: os.stat_result, kind: int, owner: int) -> None:
    """A hard link can bring in a file that is closed to the task's user, and open to root."""
    if stat.S_IFMT(found.st_mode) != kind:
        raise OSError(errno.EINVAL, "it is not a regular file, or lies behind a link")
    if owner not in (found.st_uid, os.geteuid()):
        raise OSError(errno.EPERM, "it does not belong to the task's user")
