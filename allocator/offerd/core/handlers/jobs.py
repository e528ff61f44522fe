"""The job runner: a framework like any other, one for each user and role, with a request a job."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import islice

from offerd.core.books.parties import Offer
from offerd.core.books.records import FrameworkInfo, Job, Request, Task
from offerd.core.effects import Forget, Save
from offerd.core.events import (
    Accepted,
    Acknowledged,
    FrameworkSubscribed,
    JobKilled,
    JobSubmitted,
    TaskSpec,
    TornDown,
)
from offerd.core.handlers import frameworks, launches, offers, requests, tasks
from offerd.core.names import check_name, check_role
from offerd.core.state import State
from offerd.core.status import Reason, Status, TaskState
from offerd.errors import Invalid, NotFound, OverLimit

JOB_ID_DIGITS = 8
MAX_COUNT = 100_000_000
_KEPT_ATTEMPTS = 10
CANCELLED = Status(TaskState.KILLED, None, Reason.KILLED, "it was killed before it started")


def runner_id(user: str, role: str) -> str:
    return sha256(f"{user}\0{role}".encode()).hexdigest()[:12]


def runner_name(job: Job) -> str:
    return f"jobs:{job.user}"


def submit(state: State, event: JobSubmitted) -> None:
    job = event.job
    _check(state, job)
    if runner_id(job.user, job.role) not in state.frameworks:
        runner = FrameworkInfo(
            runner_id(job.user, job.role),
            runner_name(job),
            (job.role,),
            declares_requests=True,
            runs_jobs=True,
            accepts_revocable=True,
            principal=job.principal,
        )
        frameworks.subscribe(state, FrameworkSubscribed(runner))
    job.submitted_ms, job.serial = state.now_ms, state.next_serial()
    enter(state, job)
    want(state, job)
    state.emit(Save(job))


def enter(state: State, job: Job) -> None:
    state.jobs[job.id], state.job_tasks[job.id], state.requeued[job.id] = job, {}, {}
    state.jobs_by_runner[runner_id(job.user, job.role)] += 1
    state.open_jobs[job.principal] += job.ended_ms is None
    state.queued_tasks[job.principal] += job.pending


def _check(state: State, job: Job) -> None:
    check_name("job name", job.name)
    check_name("user", job.user)
    check_role(job.role)
    requests.check_wish(state, job.shape, job.role, job.rules)
    if job.count % (job.rules.gang or 1):
        raise Invalid(f"{job.count} tasks are no whole number of gangs of {job.rules.gang}")
    if not 1 <= job.count <= MAX_COUNT:
        raise Invalid(f"a job has from 1 to {MAX_COUNT:,} tasks, not {job.count:,}")
    limits, queued = state.settings.limits, state.queued_tasks[job.principal]
    if state.open_jobs[job.principal] >= limits.open_jobs:
        raise OverLimit(
            f"you have {limits.open_jobs:,} open jobs, which is the limit (limits.open_jobs); "
            "submit many tasks as one array"
        )
    if queued + job.count > limits.queued_tasks:
        raise OverLimit(
            f"you have {queued:,} tasks queued, and {job.count:,} more would pass the limit of "
            f"{limits.queued_tasks:,} (limits.queued_tasks)"
        )


def want(state: State, job: Job) -> None:
    """Bring the job's request in line with what it has yet to launch."""
    runner = state.frameworks[runner_id(job.user, job.role)]
    if not job.pending and job.id not in runner.requests:
        return
    request = runner.requests.get(job.id) or Request(
        runner.info.id, job.id, job.role, job.shape, 0, job.serial, job.rules
    )
    runner.requests[job.id], request.total = request, request.launched + job.pending
    offers.queue(state, runner, request)
    if not job.pending:
        del runner.requests[job.id]


def take_offer(state: State, offer: Offer) -> None:
    assert offer.request
    job, held = state.jobs[offer.request.name], offer.gang or [offer]
    count, requeued = sum(each.task_count for each in held), state.requeued[job.id]
    earlier = {index: requeued.pop(index) for index in list(islice(requeued, count))}
    for task in earlier.values():
        del offer.seat.framework.tasks[task.name], state.tasks[task.id]
        state.emit(Forget(task))
    fresh = range(job.launched, job.launched + count - len(earlier))
    job.launched, job.requeued = fresh.stop, len(requeued)
    state.queued_tasks[job.principal] -= count
    indexes = [*earlier, *fresh]
    specs = [TaskSpec(job.task_name(index), job.command) for index in indexes]
    accept = Accepted(offer.request.framework_id, [each.id for each in held], specs)
    for index, task in zip(indexes, launches.book_tasks(state, accept), strict=True):
        task.job_id, task.index, task.command, task.principal = job.id, index, None, job.principal
        if before := earlier.get(index):
            task.earlier = (*before.earlier, before.as_attempt())[-_KEPT_ATTEMPTS:]
        state.job_tasks[job.id][index] = task
        tasks.launch(state, task)
    want(state, job)
    state.emit(Save(job))


def count_outcomes(state: State, ended: Sequence[Task]) -> None:
    """Take note of one task, or of a whole gang, which runs again whole or not at all."""
    job = state.jobs[ended[0].job_id]
    again = not job.killed and _deserves_another_run(ended)
    for task in sorted(
        ended, key=lambda each: not again and each.status.reason == Reason.GANG_FAILED
    ):
        if task.usage:
            job.usage = job.usage + task.usage if job.usage else task.usage
        if again:
            _set_requeued(state, job, task, True)
        else:
            _count(state, job, task)
    if again:
        want(state, job)
    _save(state, job)


def _deserves_another_run(ended: Sequence[Task]) -> bool:
    if any(task.kill_requested and not task.kill_cause for task in ended):
        return False  # Its owner has killed it.
    return any(task.status.reason == Reason.EVICTED for task in ended)


def _set_requeued(state: State, job: Job, task: Task, requeued: bool) -> None:
    queue, task.requeued = state.requeued[job.id], requeued
    if requeued:
        queue[task.index] = task
    else:
        del queue[task.index]
    state.queued_tasks[job.principal] += len(queue) - job.requeued
    job.requeued = len(queue)
    state.emit(Save(task))


def _count(state: State, job: Job, task: Task) -> None:
    outcome = task.status.state
    job.outcomes[outcome] = job.outcomes.get(outcome, 0) + 1
    if outcome is not TaskState.FINISHED:
        job.first_failure = job.first_failure or task.status
    tasks.acknowledge(state, Acknowledged(task.framework_id, [task.name]))


def kill(state: State, event: JobKilled) -> None:
    job = state.jobs.get(event.job_id)
    if job is None:
        raise NotFound(f"job {event.job_id!r} is unknown, or was forgotten")
    if job.ended_ms is not None:
        return
    launched = state.job_tasks[job.id]
    doomed = list(launched.values())
    if event.index is None:
        job.killed = True
        if unplaced := job.pending - job.requeued:
            state.queued_tasks[job.principal] -= unplaced
            job.cancelled, job.first_failure = unplaced, job.first_failure or CANCELLED
    elif (named := launched[event.index]).requeued and named.gang_id:
        doomed = [task for task in doomed if task.gang_id == named.gang_id]
    else:
        doomed = [named]
    for task in doomed:
        if task.requeued:
            _set_requeued(state, job, task, False)
            _count(state, job, task)
        tasks.kill(state, task)
    want(state, job)
    _save(state, job)


def _save(state: State, job: Job) -> None:
    state.emit(Save(job))
    if job.pending or job.live:
        return
    job.ended_ms = state.now_ms
    state.past_jobs[job.id] = job
    state.open_jobs[job.principal] -= 1
    while len(state.past_jobs) > state.settings.keep_jobs:
        _forget(state, next(iter(state.past_jobs.values())))


def forget_old(state: State) -> None:
    before_ms = state.now_ms - state.settings.keep_for_ms
    while (job := next(iter(state.past_jobs.values()), None)) and (job.ended_ms or 0) < before_ms:
        _forget(state, job)


def _forget(state: State, job: Job) -> None:
    for task in list(state.job_tasks[job.id].values()):
        tasks.forget(state, task)
    del state.jobs[job.id], state.past_jobs[job.id], state.job_tasks[job.id]
    del state.requeued[job.id]
    state.emit(Forget(job))
    runner = runner_id(job.user, job.role)
    state.jobs_by_runner[runner] -= 1
    if not state.jobs_by_runner[runner]:
        del state.jobs_by_runner[runner]
        frameworks.tear_down(state, TornDown(runner, "its last job was forgotten"))
