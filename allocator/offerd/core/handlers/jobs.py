"""The job runner: a framework like any other, one for each user and role, with a request a job."""

from hashlib import sha256

from offerd.core.books.parties import Offer
from offerd.core.books.records import FrameworkInfo, Job, Task
from offerd.core.effects import Forget, Save
from offerd.core.events import (
    Accepted,
    Acknowledged,
    FrameworkSubscribed,
    JobKilled,
    JobSubmitted,
    RequestSet,
    TaskSpec,
    TornDown,
)
from offerd.core.handlers import frameworks, launches, requests, tasks
from offerd.core.names import check_name, check_role
from offerd.core.state import State
from offerd.core.status import Reason, Status, TaskState
from offerd.errors import Invalid, NotFound, OverLimit

JOB_ID_DIGITS = 8
MAX_COUNT = 100_000_000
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
            principal=job.principal,
        )
        frameworks.subscribe(state, FrameworkSubscribed(runner))
    job.submitted_ms = state.now_ms
    enter(state, job)
    _want(state, job, job.count)
    state.emit(Save(job))


def enter(state: State, job: Job) -> None:
    state.jobs[job.id], state.job_tasks[job.id] = job, {}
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


def _want(state: State, job: Job, total: int) -> None:
    requests.set_request(
        state, RequestSet(runner_id(job.user, job.role), job.id, job.shape, total, rules=job.rules)
    )


def take_offer(state: State, offer: Offer) -> None:
    assert offer.request
    job = state.jobs[offer.request.name]
    held = offer.gang or [offer]
    indexes = range(job.launched, job.launched + sum(each.task_count for each in held))
    specs = [TaskSpec(job.task_name(index), job.command) for index in indexes]
    accept = Accepted(offer.request.framework_id, [each.id for each in held], specs)
    booked = launches.book_tasks(state, accept)
    for index, task in zip(indexes, booked, strict=True):
        task.job_id, task.index, task.command = job.id, index, None
        task.principal = job.principal
        state.job_tasks[job.id][index] = task
        tasks.launch(state, task)
    job.launched = indexes.stop
    state.queued_tasks[job.principal] -= len(indexes)
    if not job.pending:
        _want(state, job, 0)
    state.emit(Save(job))


def count_outcome(state: State, task: Task) -> None:
    job, outcome = state.jobs[task.job_id], task.status.state
    job.outcomes[outcome] = job.outcomes.get(outcome, 0) + 1
    if outcome is not TaskState.FINISHED:
        job.first_failure = job.first_failure or task.status
    tasks.acknowledge(state, Acknowledged(task.framework_id, [task.name]))
    _save(state, job)


def kill(state: State, event: JobKilled) -> None:
    job = state.jobs.get(event.job_id)
    if job is None:
        raise NotFound(f"job {event.job_id!r} is unknown, or was forgotten")
    if job.pending:
        state.queued_tasks[job.principal] -= job.pending
        job.cancelled = job.pending
        job.first_failure = job.first_failure or CANCELLED
        _want(state, job, 0)
        _save(state, job)
    for task in state.job_tasks.get(job.id, {}).values():
        tasks.kill(state, task)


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
    state.emit(Forget(job))
    runner = runner_id(job.user, job.role)
    state.jobs_by_runner[runner] -= 1
    if not state.jobs_by_runner[runner]:
        del state.jobs_by_runner[runner]
        frameworks.tear_down(state, TornDown(runner, "its last job was forgotten"))
