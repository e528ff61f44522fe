"""Rebuilds the books from stored records. Offers and load start afresh."""

from collections.abc import Sequence

from offerd.core.books.records import AgentInfo, FrameworkInfo, Job, Record, Request, Task
from offerd.core.handlers import agents, frameworks, offers, tasks
from offerd.core.state import State

_ORDER = (AgentInfo, FrameworkInfo, Request, Job, Task)  # Each refers only to those before it.


def restore(state: State, records: Sequence[Record]) -> None:
    for record in sorted(records, key=_precedence):
        match record:
            case AgentInfo():
                agents.await_return(state, agents.add(state, record))
            case FrameworkInfo(runs_jobs=True):
                frameworks.add(state, record).connected = True
            case FrameworkInfo():
                frameworks.await_return(state, frameworks.add(state, record))
            case Request():
                _restore_request(state, record)
            case Job():
                state.jobs[record.id], state.job_tasks[record.id] = record, {}
                if record.ended_ms is not None:
                    state.past_jobs[record.id] = record
            case Task():
                _restore_task(state, record)


def _precedence(record: Record) -> tuple[int, int]:
    if isinstance(record, Job):
        return _ORDER.index(Job), record.ended_ms or record.submitted_ms
    if isinstance(record, Task):
        return _ORDER.index(Task), record.ended_ms or record.launched_ms
    return _ORDER.index(type(record)), 0


def _restore_request(state: State, request: Request) -> None:
    framework = state.frameworks[request.framework_id]
    framework.requests[request.name] = request
    state.serial = max(state.serial, request.serial)
    offers.queue(state, framework.seats[request.role], request)


def _restore_task(state: State, task: Task) -> None:
    framework = state.frameworks.get(task.framework_id)
    state.tasks[task.id] = task
    if task.job_id:
        state.job_tasks[task.job_id][task.index] = task
    if task.acknowledged:
        state.past_tasks[task.id] = task
    elif task.status.state.terminal:
        state.frameworks[task.framework_id].tasks[task.name] = task
    else:
        state.agents.set_aside(state.agents.by_id[task.agent_id], task.resources)
        tasks.enter(state, task)
        if framework:
            state.sorter.allocate(framework.seats[task.role].node, task.resources.quantities)
