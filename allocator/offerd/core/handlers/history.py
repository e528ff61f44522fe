"""Tasks that have ended, from their acknowledgement until they are forgotten."""

from offerd.core.books.records import Task
from offerd.core.effects import Forget, Save
from offerd.core.events import Acknowledged
from offerd.core.state import State


def acknowledge(state: State, event: Acknowledged) -> None:
    known = state.framework(event.framework_id).tasks
    for name in event.task_names:
        if name in known and known[name].status.state.terminal:
            retire(state, known.pop(name))


def retire(state: State, task: Task) -> None:
    """Nobody waits for this outcome any more. It stays on view until newer ones push it out."""
    task.acknowledged = True
    state.past_tasks[task.id] = task
    state.emit(Save(task))
    while len(state.past_tasks) > state.settings.keep_tasks:
        forget(state, next(iter(state.past_tasks.values())))


def forget_old(state: State) -> None:
    past, before_ms = state.past_tasks.values(), state.now_ms - state.settings.keep_for_ms
    while (task := next(iter(past), None)) and (task.ended_ms or 0) < before_ms:
        forget(state, task)


def forget(state: State, task: Task) -> None:
    del state.tasks[task.id], state.past_tasks[task.id]
    if task.job_id:
        del state.job_tasks[task.job_id][task.index]
    state.emit(Forget(task))
