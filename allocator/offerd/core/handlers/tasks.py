"""The life of a task, from its booking until it is forgotten."""

from offerd.core.books.parties import Agent
from offerd.core.books.records import Task
from offerd.core.books.refusals import end_outgrown_waits
from offerd.core.effects import Confirm, Forget, Kill, Launch, Save, SendUpdate
from offerd.core.events import Acknowledged, KillAsked, LaunchUpdated, Reconciled
from offerd.core.state import State
from offerd.core.status import TRANSITIONS, Reason, Status, TaskState

UNKNOWN = Status(TaskState.LOST, None, Reason.UNKNOWN_TASK, "the master knows no such task")


def enter(state: State, task: Task) -> None:
    """Index a live task whose resources are set aside already."""
    agent = state.agents.by_id[task.agent_id]
    state.tasks[task.id] = agent.tasks[task.id] = task
    state.agents.count_use(agent, task.resources, +1)
    state.task_counts[task.status.state] += 1
    if framework := state.frameworks.get(task.framework_id):
        framework.tasks[task.name] = task


def launch(state: State, task: Task) -> None:
    command = task.command or state.jobs[task.job_id].command
    identity = {"OFFERD_TASK_ID": task.name, "OFFERD_FRAMEWORK_ID": task.framework_id}
    if task.job_id:
        identity |= {
            "OFFERD_JOB_ID": task.job_id,
            "OFFERD_TASK_INDEX": str(task.index),
            "OFFERD_TASK_COUNT": str(state.jobs[task.job_id].count),
        }
    state.emit(Launch(task, command, identity))


def update(state: State, event: LaunchUpdated) -> None:
    agent = state.agents.by_id.get(event.agent_id)
    if agent and (task := agent.tasks.get(event.launch_id)):
        advance(state, task, event.status)
    if event.status.state.terminal:
        state.emit(Confirm(event.agent_id, event.launch_id))


def advance(state: State, task: Task, status: Status) -> None:
    if status.state not in TRANSITIONS[task.status.state]:
        return
    state.task_counts[task.status.state] -= 1
    state.task_counts[status.state] += 1
    task.status, task.command = status, None
    state.emit(Save(task))
    framework = state.frameworks.get(task.framework_id)
    if framework and not framework.info.runs_jobs:
        state.emit(SendUpdate(task.framework_id, task.name, status, task))
    if not status.state.terminal:
        return
    task.ended_ms = state.now_ms
    _free(state, task, state.agents.by_id[task.agent_id])
    if framework is None:
        retire(state, task)
        return
    state.sorter.release(framework.seats[task.role].node, task.resources.quantities)
    if framework.info.runs_jobs:
        state.runner_inbox.append(task)


def _free(state: State, task: Task, agent: Agent) -> None:
    del agent.tasks[task.id]
    state.agents.count_use(agent, task.resources, -1)
    state.agents.give_back(agent, task.resources)
    if any(task.id in measurement.summary.by_task for measurement in agent.load.values()):
        state.gate.review(agent)  # Its measured load leaves the estimate with it.
    end_outgrown_waits(agent)
    state.reopen(agent)


def lose(state: State, task: Task, message: str) -> None:
    advance(state, task, Status(TaskState.LOST, None, Reason.AGENT_LOST, message))


def ask_to_kill(state: State, event: KillAsked) -> None:
    task = state.framework(event.framework_id).tasks.get(event.task_name)
    if task is None or task.status.state.terminal:
        reconcile(state, Reconciled(event.framework_id, [event.task_name]))
    else:
        kill(state, task)


def kill(state: State, task: Task) -> None:
    """The wish is stored, and repeated whenever the agent registers."""
    if not task.status.state.terminal and not task.kill_requested:
        task.kill_requested = True
        state.emit(Save(task))
        state.emit(Kill(task.agent_id, task.id))


def reconcile(state: State, event: Reconciled) -> None:
    known = state.framework(event.framework_id).tasks
    for name in event.task_names or known:
        task = known.get(name)
        state.emit(SendUpdate(event.framework_id, name, task.status if task else UNKNOWN, task))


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


def forget(state: State, task: Task) -> None:
    del state.tasks[task.id], state.past_tasks[task.id]
    if task.job_id:
        del state.job_tasks[task.job_id][task.index]
    state.emit(Forget(task))
