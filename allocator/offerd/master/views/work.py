"""Tasks, and the progress of jobs."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from offerd import wire
from offerd.core.books.parties import Framework
from offerd.core.books.records import Job, Task
from offerd.core.handlers.jobs import CANCELLED, runner_id, runner_name
from offerd.core.state import State
from offerd.core.status import LIVE, Status, TaskState
from offerd.master.lookup import Subject, Unplaced, id_of
from offerd.v1 import operator_pb2

_PENDING = Status(TaskState.PENDING)


class Listing(NamedTuple):
    total: int
    tasks: Iterable[Task | Unplaced]  # Lazy: a job may have millions that wait.


def list_tasks(state: State, subject: Subject | None) -> Listing:
    if isinstance(subject, Task | Unplaced):
        return Listing(1, [subject])
    if isinstance(subject, Job):
        placed = [task for _, task in sorted(state.job_tasks[subject.id].items())]
        total = len(placed) + subject.count - subject.launched
        return Listing(total, chain(placed, _unplaced(subject, subject.launched)))
    tasks, jobs = list(state.tasks.values()), list(state.jobs.values())
    if isinstance(subject, Framework):
        tasks = [task for task in tasks if task.framework_id == subject.info.id]
        jobs = [job for job in jobs if runner_id(job.user, job.role) == subject.info.id]
    live = [task for task in tasks if task.ended_ms is None]
    ended = sorted((t for t in tasks if t.ended_ms is not None), key=lambda t: -(t.ended_ms or 0))
    waiting = [_unplaced(job, job.launched) for job in jobs if job.pending]
    # One row stands for all that a job lost before they were placed.
    cancelled = [Unplaced(job, job.launched) for job in reversed(jobs) if job.cancelled]
    total = len(tasks) + sum(job.pending for job in jobs) + len(cancelled)
    return Listing(total, chain(live, *waiting, ended, cancelled))


def _unplaced(job: Job, first: int) -> Iterator[Unplaced]:
    return (Unplaced(job, index) for index in range(first, job.count))


def describe_task(state: State, task: Task | Unplaced) -> operator_pb2.Task:
    if isinstance(task, Unplaced):
        job = task.job
        return operator_pb2.Task(
            id=id_of(task),
            name=job.name,
            job_id=job.id,
            framework=runner_name(job),
            role=job.role,
            status=wire.encode_status(status_of(task)),
            resources=wire.encode_resources(job.shape),
        )
    return operator_pb2.Task(
        id=id_of(task),
        name=state.jobs[task.job_id].name if task.job_id in state.jobs else task.name,
        job_id=task.job_id,
        framework=task.framework_name,
        role=task.role,
        status=wire.encode_status(task.status),
        agent=task.agent_name,
        resources=wire.encode_resources(task.resources),
        launched_at=task.launched_ms / 1000,
        ended_at=None if task.ended_ms is None else task.ended_ms / 1000,
        hostname=task.hostname,
        deadline_at=task.deadline_ms and task.deadline_ms / 1000,
    )


def status_of(task: Task | Unplaced) -> Status:
    if isinstance(task, Task):
        return task.status
    return CANCELLED if task.job.cancelled else _PENDING


def progress(subject: Job | Task | Unplaced) -> operator_pb2.WatchResponse:
    if isinstance(subject, Job):
        counts = {TaskState.PENDING: subject.pending, TaskState.RUNNING: subject.live}
        counts |= subject.outcomes
        counts[TaskState.KILLED] = counts.get(TaskState.KILLED, 0) + subject.cancelled
        failure = subject.first_failure
    else:
        status = status_of(subject)
        counts = {TaskState.RUNNING if status.state in LIVE else status.state: 1}
        failed = status.state.terminal and status.state is not TaskState.FINISHED
        failure = status if failed else None
    response = operator_pb2.WatchResponse(
        id=id_of(subject),
        total=sum(counts.values()),
        done=not any(count for state, count in counts.items() if not state.terminal),
        first_failure=wire.encode_status(failure) if failure else None,
    )
    for state, count in counts.items():
        setattr(response, state, count)
    return response
