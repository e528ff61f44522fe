"""The calls that follow jobs and tasks, and bring back what they made."""

import asyncio
from contextlib import suppress
from itertools import islice

from offerd.core.books.records import Job, Task
from offerd.core.handlers import jobs
from offerd.core.names import check_pattern
from offerd.errors import Invalid
from offerd.master.access.rules import check_owner
from offerd.master.files import read_files
from offerd.master.lookup import (
    Unplaced,
    find,
    find_job,
    find_work,
    id_of,
    owner_of,
)
from offerd.master.services.guard import Call, rpc
from offerd.master.services.paging import pages
from offerd.master.views import work
from offerd.v1 import operator_pb2 as api

MAX_LISTED = 250_000
_PROGRESS_SECONDS = 0.05  # An array's progress is sent no more often than this.


class FollowingCalls:
    @rpc
    async def Watch(self, request: api.WatchRequest, call: Call) -> None:
        shell = call.shell
        subject = find_work(shell.state, request.id, call.principal.id)
        full_id = id_of(subject)
        with shell.watching(_record_id(subject)) as changed:
            sent = None
            while not (sent and sent.done):
                if sent:
                    await changed.wait()
                changed.clear()
                progress = work.progress(shell.state, subject := find_work(shell.state, full_id))
                if progress != sent:
                    await call.write(sent := progress)
                if isinstance(subject, Job) and progress.total > 1 and not progress.done:
                    await _pause(subject, changed)

    @rpc
    async def ReadLogs(self, request: api.ReadLogsRequest, call: Call) -> None:
        subject = find_work(call.shell.state, request.id, call.principal.id)
        check_owner(call.principal, owner_of(subject), id_of(subject))
        try:
            await call.shell.relay.relay(subject, request, call.context.write)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    @rpc
    async def Fetch(self, request: api.FetchRequest, call: Call) -> None:
        state = call.shell.state
        subject = find_work(state, request.id, call.principal.id)
        check_owner(call.principal, owner_of(subject), id_of(subject))
        if isinstance(subject, Unplaced):
            raise Invalid(f"task {id_of(subject)} has not started")
        job = subject if isinstance(subject, Job) else state.jobs.get(subject.job_id)
        patterns = list(
            map(check_pattern, request.patterns[: jobs.MAX_LISTED] or (job.outputs if job else ()))
        )
        if not patterns:
            raise Invalid(f"{id_of(subject)} declares no outputs; name the files that you want")
        for task in work.launched_tasks(state, subject) if isinstance(subject, Job) else [subject]:
            async for piece in read_files(call.shell.file_reads, task, patterns):
                await call.context.write(piece)

    @rpc
    async def ListTasks(self, request: api.ListTasksRequest, call: Call) -> None:
        state = call.shell.state
        total, tasks = work.list_tasks(
            state, find(state, request.id, call.principal.id) if request.id else None
        )
        limit = min(request.limit or total, total)
        if limit > MAX_LISTED:
            raise Invalid(
                f"{total:,} tasks match, and a listing holds at most {MAX_LISTED:,}: "
                "set a limit, or name one job or task"
            )
        for page in pages(work.describe_task(state, task) for task in islice(tasks, limit)):
            await call.write(api.ListTasksResponse(tasks=page, total=total))

    @rpc
    async def ListJobs(self, request: api.ListJobsRequest, call: Call) -> None:
        state = call.shell.state
        found = (
            [find_job(state, request.id, call.principal.id)]
            if request.id
            else work.list_jobs(state)
        )
        for page in pages(work.describe_job(state, job) for job in found[: request.limit or None]):
            await call.write(api.ListJobsResponse(jobs=page, total=len(found)))


async def _pause(job: Job, changed: asyncio.Event) -> None:
    """Let changes gather, but hold back no news of its end."""
    has_changed = False
    with suppress(TimeoutError):
        async with asyncio.timeout(_PROGRESS_SECONDS):
            while job.ended_ms is None:
                has_changed = await changed.wait()
                changed.clear()
    if has_changed:
        changed.set()


def _record_id(subject: Job | Task | Unplaced) -> str:
    """The record that changes whenever `subject` starts or ends."""
    if isinstance(subject, Task):
        return subject.job_id or subject.id
    return subject.job.id if isinstance(subject, Unplaced) else subject.id
