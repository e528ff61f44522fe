"""Relays what tasks wrote from their agents, a piece at a time, at the reader's pace."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import count
from typing import Any

from offerd.core.books.records import Job, Task
from offerd.master.lookup import Unplaced, id_of
from offerd.master.shell import Shell
from offerd.v1.agent_pb2 import OutputChunk
from offerd.v1.operator_pb2 import ReadLogsResponse

Send = Callable[[ReadLogsResponse], Awaitable[None]]

_LONG_POLL_SECONDS = 20
_RETRY_SECONDS = 0.25
_MOST_FOLLOWED = 256  # Tasks of one job at a time. The others get their turn as those end.


class OutputRelay:
    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._read_ids = count(1)
        self._answers: dict[tuple[str, int], asyncio.Future[OutputChunk]] = {}

    def receive(self, agent_id: str, chunk: OutputChunk) -> None:
        if answer := self._answers.pop((agent_id, chunk.read_id), None):
            answer.set_result(chunk)

    async def relay(self, subject: Job | Task | Unplaced, follow: bool, send: Send) -> None:
        if isinstance(subject, Task):
            await self._relay_task(subject, follow, send)
            return
        if isinstance(subject, Job):
            job_id, indexes = subject.id, range(subject.count)
        else:
            job_id, indexes = subject.job.id, range(subject.index, subject.index + 1)
        turn, room = asyncio.Lock(), asyncio.Semaphore(_MOST_FOLLOWED if follow else 1)

        async def send_in_turn(response: ReadLogsResponse) -> None:
            async with turn:  # gRPC allows one write at a time.
                await send(response)

        async with asyncio.TaskGroup() as group:
            async for task in self._launched(job_id, indexes, follow):
                await room.acquire()
                reader = group.create_task(self._relay_task(task, follow, send_in_turn))
                reader.add_done_callback(lambda _: room.release())

    async def _launched(self, job_id: str, indexes: range, follow: bool) -> AsyncIterator[Task]:
        shell = self._shell
        for index in indexes:
            while (job := shell.state.jobs.get(job_id)) and index >= job.launched:
                if not follow or not job.pending:
                    return
                with shell.watching(job_id) as changed:
                    await changed.wait()
            if job is None:
                return
            if task := shell.state.job_tasks[job_id].get(index):
                yield task

    async def _relay_task(self, task: Task, follow: bool, send: Send) -> None:
        stdout_offset = stderr_offset = 0
        while True:
            chunk = await self._read(task, stdout_offset, stderr_offset, follow)
            if chunk is None:
                if follow and task.agent_id in self._shell.state.agents.by_id:
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                chunk = OutputChunk(error=f"agent {task.agent_name} is not connected")
            stdout_offset += len(chunk.stdout)
            stderr_offset += len(chunk.stderr)
            has_output = bool(chunk.stdout or chunk.stderr)
            last = chunk.complete or bool(chunk.error) or not (follow or has_output)
            if has_output or last:
                await send(
                    ReadLogsResponse(
                        task_id=id_of(task),
                        stdout=chunk.stdout,
                        stderr=chunk.stderr,
                        last=last,
                        error=chunk.error,
                    )
                )
            if last:
                return

    async def _read(
        self, task: Task, stdout_offset: int, stderr_offset: int, wait: bool
    ) -> OutputChunk | None:
        """None if the agent is not connected, or goes away before it answers."""
        shell = self._shell
        stream = shell.agents.streams.get(task.agent_id)
        if stream is None:
            return None
        key = task.agent_id, next(self._read_ids)
        answer = self._answers[key] = asyncio.Future()
        shell.agents.draft(task.agent_id).reads.add(
            read_id=key[1],
            launch_id=task.id,
            stdout_offset=stdout_offset,
            stderr_offset=stderr_offset,
            wait_seconds=_LONG_POLL_SECONDS if wait else 0,
        )
        shell.flush_soon()
        try:
            either: list[asyncio.Future[Any]] = [answer, stream.closed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._answers.pop(key, None)
        return answer.result() if answer.done() else None
