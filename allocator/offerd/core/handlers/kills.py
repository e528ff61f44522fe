"""Tells tasks to stop. Each stays on the books until its agent reports its end."""

from offerd.core.books.parties import Agent
from offerd.core.books.records import Task
from offerd.core.durations import format_duration
from offerd.core.effects import Kill, Save
from offerd.core.state import State
from offerd.core.status import Reason, Status, TaskState


def kill(state: State, task: Task, cause: Status | None = None) -> None:
    """The wish is stored, and repeated whenever the agent registers.

    With no cause it is the owner's wish, which overrides the master's own.
    """
    is_news = not task.kill_requested or (task.kill_cause and not cause)
    if is_news and not task.status.state.terminal:
        task.kill_requested, task.kill_cause = True, cause
        state.emit(Save(task))
        send_kill(state, task)


def evict(state: State, task: Task, why: str) -> None:
    """It may be dying already, in a grace period that is too long."""
    if not task.evicted:
        cause = Status(TaskState.KILLED, None, Reason.EVICTED, f"evicted because {why}")
        task.kill_cause = task.kill_cause if task.kill_requested else cause
        task.kill_requested = task.evicted = True
        state.agents.count_eviction(state.agents.by_id[task.agent_id], +1)
        state.emit(Save(task))
        send_kill(state, task)


def send_kill(state: State, task: Task) -> None:
    grace_ms = state.settings.lending.grace_ms if task.evicted else None
    state.emit(Kill(task.agent_id, task.id, grace_ms))


def enforce_time_limits(state: State) -> None:
    for task in state.time_limits.pop_due(state.now_ms):
        assert task.deadline_ms
        limit = format_duration(task.deadline_ms - task.launched_ms)
        message = f"it ran past its time limit of {limit}"
        kill(state, task, Status(TaskState.KILLED, None, Reason.TIME_LIMIT, message))


def stop_idle_executors(state: State, agent: Agent) -> None:
    """They would keep a drain from ever ending."""
    if agent.drain:
        busy = {task.executor_launch_id for task in agent.tasks.values()}
        cause = Status(TaskState.KILLED, None, Reason.DRAINED, "its agent is draining")
        for task in agent.tasks.values():
            if task.is_executor and task.id not in busy:
                kill(state, task, cause)
