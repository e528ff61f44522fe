"""Finds what a user means by an id, which may be cut short."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from offerd.core.books.parties import Agent, Framework
from offerd.core.books.records import Job, Task
from offerd.core.state import State
from offerd.errors import Invalid, NotFound, suggest

_MOST_LISTED = 5


@dataclass(frozen=True, slots=True)
class Unplaced:
    """A task of a job that has not been launched, and so has no record."""

    job: Job
    index: int


Subject = Job | Task | Unplaced | Framework
Found = TypeVar("Found", bound=Subject)


def find(state: State, text: str) -> Subject:
    text = text.strip()
    if not text:
        raise Invalid("the id is empty")
    prefix, _, index = text.partition(".")
    is_index = prefix and index.isdecimal() and len(index) < 20
    if is_index and (jobs := _starting(state.jobs, prefix)):
        return task_of(state, _only(text, [state.jobs[key] for key in jobs]), int(index))
    if exact := state.jobs.get(text) or state.tasks.get(text) or state.frameworks.get(text):
        return exact
    # A job's tasks go by the job's id. Their launch ids would only make prefixes ambiguous.
    launches = {key: task for key, task in state.tasks.items() if not task.job_id}
    candidates: list[Subject] = [
        *(each for each in state.frameworks.values() if each.info.name == text),
    ] or [
        *(state.jobs[key] for key in _starting(state.jobs, text)),
        *(launches[key] for key in _starting(launches, text)),
        *(state.frameworks[key] for key in _starting(state.frameworks, text)),
    ]
    if not candidates:
        names = [each.info.name for each in state.frameworks.values()]
        hint = suggest(text, [*list(state.jobs)[-1000:], *names[-1000:], *_job_names(state, text)])
        raise NotFound(f"no job, task or framework has an id that starts with {text!r}{hint}")
    return _only(text, candidates)


def find_work(state: State, text: str) -> Job | Task | Unplaced:
    subject = find(state, text)
    if isinstance(subject, Framework):
        raise Invalid(f"{text!r} is a framework; name one of its tasks (`offerd ps {text}`)")
    return subject


def find_job(
    state: State, text: str, principal: str, user: str = "", shortest_prefix: int = 0
) -> Job:
    """As `find`, but a name means the caller's latest job of that name."""
    own = (job for job in state.jobs.values() if job.principal == principal)
    own = (job for job in own if not user or job.user == user)
    if text not in state.jobs and (named := [job for job in own if job.name == text]):
        return max(named, key=lambda job: job.serial)
    subject = None
    if text in state.jobs or not 0 < len(text.strip()) < shortest_prefix:
        with suppress(NotFound):
            subject = find(state, text)
    if subject is None:
        hint = suggest(text, _job_names(state, text))
        raise NotFound(f"no job has the name or the id {text!r}{hint}")
    if not isinstance(subject, Job):
        raise Invalid(f"{text!r} is not a job")
    return subject


def find_agent(state: State, name: str) -> Agent:
    if name not in state.agents.by_name:
        raise NotFound(f"no agent is {name!r}{suggest(name, state.agents.by_name)}")
    return state.agents.by_name[name]


def task_of(state: State, job: Job, index: int) -> Task | Unplaced:
    if index >= job.count:
        raise NotFound(f"job {job.id} has tasks 0 to {job.count - 1}, and no task {index}")
    if index >= job.launched:
        return Unplaced(job, index)
    if index not in state.job_tasks[job.id]:
        raise NotFound(f"task {job.task_name(index)} ended too long ago to be remembered")
    return state.job_tasks[job.id][index]


def id_of(subject: Subject) -> str:
    """The id that users know it by."""
    match subject:
        case Task():
            return subject.name if subject.job_id else subject.id
        case Unplaced(job, index):
            return job.task_name(index)
        case Framework():
            return subject.info.id
        case Job():
            return subject.id


def owner_of(subject: Subject) -> str:
    """The name of its principal."""
    if isinstance(subject, Unplaced):
        return subject.job.principal
    return subject.info.principal if isinstance(subject, Framework) else subject.principal


def _job_names(state: State, other_than: str) -> list[str]:
    return sorted({job.name for job in list(state.jobs.values())[-1000:]} - {other_than})


def _starting(keys: Iterable[str], prefix: str) -> list[str]:
    return [key for key in keys if key.startswith(prefix.lower())]


def _only(text: str, candidates: list[Found]) -> Found:
    if len(candidates) > 1:
        listed = ", ".join(id_of(each) for each in candidates[:_MOST_LISTED])
        more = ", ..." if len(candidates) > _MOST_LISTED else ""
        raise Invalid(f"{text!r} is ambiguous: it matches {listed}{more}")
    return candidates[0]
