"""A stream of output on disk: files named STREAM.OFFSET, for the offset of their first byte.

Offsets count all that the task wrote. What lies in no file was dropped.
"""

import os
from contextlib import suppress
from typing import NamedTuple

STREAMS = ("stdout", "stderr")
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_MOST_SEGMENTS = 64  # A disk that fills again and again leaves many small ones.


class SegmentWriter:
    """Keeps the last `limit_bytes` at most, and drops half of that at a time."""

    def __init__(self, directory: str, stream: str, limit_bytes: int) -> None:
        self._prefix = f"{directory}/{stream}."
        self._limit_bytes = limit_bytes
        self._sizes = {0: 0}  # By offset, oldest first.
        self._start = 0  # Of the last segment.

    def write(self, data: bytes | memoryview) -> None:
        """A full disk costs the task this output, and not its life."""
        end = self._end + len(data)
        try:
            while data:
                data = data[self._write_some(data) :]
        except OSError:
            self._skip_to(end)

    @property
    def _end(self) -> int:
        return self._start + self._sizes[self._start]

    def _write_some(self, data: bytes | memoryview) -> int:
        segment_bytes = self._limit_bytes // 2
        if self._sizes[self._start] == segment_bytes:
            self._begin(self._end)
        data = data[: segment_bytes - self._sizes[self._start]]
        while (
            sum(self._sizes.values()) + len(data) > self._limit_bytes
            or len(self._sizes) > _MOST_SEGMENTS
        ):
            self._remove(next(iter(self._sizes)))
        written = self._append(data)
        self._sizes[self._start] += written
        return written

    def _skip_to(self, offset: int) -> None:
        """An empty file needs no room, and shows readers where the gap ends."""
        previous = self._start
        self._begin(offset)
        with suppress(OSError):
            self._append(b"")
        if not self._sizes[previous]:
            self._remove(previous)

    def _begin(self, offset: int) -> None:
        self._start, self._sizes[offset] = offset, 0

    def _append(self, data: bytes | memoryview) -> int:
        descriptor = os.open(f"{self._prefix}{self._start}", _APPEND, 0o600)
        try:
            return os.write(descriptor, data)
        finally:
            os.close(descriptor)

    def _remove(self, start: int) -> None:
        del self._sizes[start]
        with suppress(OSError):
            os.unlink(f"{self._prefix}{start}")  # noqa: PTH108


class Piece(NamedTuple):
    dropped_bytes: int  # Between the offset that was asked for and `data`.
    data: bytes
    reaches_end: bool


def read_piece(directory: str, stream: str, offset: int, most_bytes: int) -> Piece:
    """Read from the first byte that is kept at or after `offset`."""
    starts = _starts(directory, stream)
    for start in starts:
        try:
            descriptor = os.open(f"{directory}/{stream}.{start}", os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:  # Dropped this instant.
            continue
        try:
            skipped = max(0, offset - start)
            data = os.pread(descriptor, most_bytes + 1, skipped)
        finally:
            os.close(descriptor)
        is_last = start == starts[-1]
        if data or is_last:
            reaches_end = is_last and len(data) <= most_bytes
            return Piece(start + skipped - offset, data[:most_bytes], reaches_end)
    return Piece(0, b"", True)


def written_bytes(directory: str, stream: str) -> int:
    with suppress(OSError):
        if starts := _starts(directory, stream):
            return starts[-1] + os.stat(f"{directory}/{stream}.{starts[-1]}").st_size  # noqa: PTH116
    return 0


def _starts(directory: str, stream: str) -> list[int]:
    names = (name.partition(".") for name in os.listdir(directory))  # noqa: PTH208
    return sorted(int(start) for kind, _, start in names if kind == stream and start.isdecimal())
