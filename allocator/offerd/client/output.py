"""Tasks' output: each byte once, however often its stream breaks, and joined by task."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from offerd.client import views
from offerd.v1 import operator_pb2 as pb

TRANSCRIPT_BYTES = 64 * 2**20


class Bookmark:
    """How far each task's output was read. A new stream starts every task from its beginning."""

    def __init__(self) -> None:
        self._read_bytes: Counter[tuple[str, str]] = Counter()
        self._ended: set[str] = set()

    def skip_read(self, stream: Iterable[pb.ReadLogsResponse]) -> Iterator[views.Output]:
        offsets: Counter[tuple[str, str]] = Counter()

        def unread(key: tuple[str, str], data: bytes, last: bool) -> bytes:
            fresh = data[self._read_bytes[key] - offsets[key] :]
            offsets[key] += len(data)
            self._read_bytes[key] += len(fresh)
            if last:
                del offsets[key], self._read_bytes[key]
            return fresh

        for piece in stream:
            if piece.task_id in self._ended:
                continue
            stdout = unread((piece.task_id, "stdout"), piece.stdout, piece.last)
            stderr = unread((piece.task_id, "stderr"), piece.stderr, piece.last)
            if piece.last:
                self._ended.add(piece.task_id)
            if stdout or stderr or piece.last or piece.error:
                yield views.Output(piece.task_id, stdout, stderr, piece.last, piece.error)


def transcribe(
    pieces: Iterable[views.Output], limit_bytes: int = TRANSCRIPT_BYTES
) -> tuple[views.Transcript, ...]:
    """Join each task's pieces, in the order of the tasks, keeping `limit_bytes` in all."""
    kept: dict[str, tuple[bytearray, bytearray]] = defaultdict(lambda: (bytearray(), bytearray()))
    errors: dict[str, str] = {}
    truncated: set[str] = set()
    for piece in pieces:
        for buffer, data in zip(kept[piece.task_id], (piece.stdout, piece.stderr), strict=True):
            if len(data) > limit_bytes:
                truncated.add(piece.task_id)
            buffer += data[:limit_bytes]
            limit_bytes = max(0, limit_bytes - len(data))
        if piece.error:
            errors[piece.task_id] = piece.error
    by_index = sorted(kept.items(), key=lambda item: (len(item[0]), item[0]))
    return tuple(
        views.Transcript(
            task, bytes(stdout), bytes(stderr), errors.get(task, ""), task in truncated
        )
        for task, (stdout, stderr) in by_index
    )
