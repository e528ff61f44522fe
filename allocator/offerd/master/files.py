"""Relays files from tasks' sandboxes, a piece at a time, at the reader's pace."""

from collections.abc import AsyncIterator, Sequence

from offerd.core.books.records import Task
from offerd.master.lookup import id_of
from offerd.master.questions import Questions
from offerd.v1.agent_pb2 import FileChunk, FileEntry
from offerd.v1.operator_pb2 import FetchResponse


async def read_files(
    reads: Questions[FileChunk], task: Task, patterns: Sequence[str]
) -> AsyncIterator[FetchResponse]:
    listing = await reads.ask(task.agent_id, launch_id=task.id, patterns=patterns)
    if listing is None or listing.error or not listing.files:
        nothing = f"nothing matches {', '.join(patterns[:3])}"
        yield FetchResponse(task_id=id_of(task), error=_trouble(task, listing) or nothing)
    for entry in listing.files if listing else ():
        async for piece in _read_file(reads, task, entry):
            yield piece


async def _read_file(
    reads: Questions[FileChunk], task: Task, entry: FileEntry
) -> AsyncIterator[FetchResponse]:
    """A file that still grows is read as far as it was listed."""
    offset, last = 0, False
    while not last:
        chunk = await reads.ask(task.agent_id, launch_id=task.id, path=entry.path, offset=offset)
        data, error = chunk.data[: entry.size - offset] if chunk else b"", _trouble(task, chunk)
        if not data and offset < entry.size:
            error = error or "it shrank while it was read"
        last = not data or offset + len(data) >= entry.size
        yield FetchResponse(
            task_id=id_of(task),
            path=entry.path,
            offset=offset,
            data=data,
            last=last and not error,
            executable=entry.executable,
            error=error,
        )
        offset += len(data)


def _trouble(task: Task, answer: FileChunk | None) -> str:
    return answer.error if answer else f"agent {task.agent_name} is not connected"
