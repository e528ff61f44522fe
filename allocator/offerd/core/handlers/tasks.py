"""The life of a task, from its booking until it is forgotten."""

from dataclasses import replace

from offerd.core.books.gangs import Gang
from offerd.core.books.parties import Agent
from offerd.core.books.records import Task
from offerd.core.books.refusals import end_outgrown_waits
from offerd.core.durations import format_duration
from offerd.core.effects import (
    Confirm,
    Ended,
    ExecutorEnded,
    Forget,
    Kill,
    Launch,
    Save,
    SendUpdate,
)
from offerd.core.events import Acknowledged, KillAsked, LaunchUpdated, Reconciled
from offerd.core.handlers import offers
from offerd.core.handlers.environment import task_environment
from offerd.core.lending.victims import Shortage
from offerd.core.state import State
from offerd.core.status import TRANSITIONS, Reason, Status, TaskState, shows_a_start

UNKNOWN = Status(TaskState.LOST, None, Reason.UNKNOWN_TASK, "the master knows no such task")


def enter(state: State, task: Task) -> None:
    """Index a live task whose resources are set aside already."""
    agent = state.agents.by_id[task.agent_id]
    state.tasks[task.id] = agent.tasks[task.id] = task
    if task.revocable:
        agent.loans[task.id] = task
        state.agents.count_eviction(agent, task.evicted)
    else:
        state.agents.count_use(agent, task.resources, +1)
    state.task_counts[task.status.state] += 1
    framework = state.frameworks.get(task.framework_id)
    if framework and task.is_executor:
        framework.executors[task.agent_id, task.executor_id] = task
    elif framework:
        framework.tasks[task.name] = task
    if task.deadline_ms is not None and not task.kill_requested:
        state.time_limits.set(task, task.deadline_ms)
    if task.gang_id:
        gang = state.gangs.setdefault(task.gang_id, Gang())
        gang.members.append(task)
        gang.live += 1


def launch(state: State, task: Task) -> None:
    """A firm task starts once the room that was lent is really free."""
    agent = state.agents.by_id[task.agent_id]
    if agent.lent and not task.revocable and _must_wait(state, agent, task):
        agent.deferred[task] = None
        if not task.executor_id:  # An executor's limit is tied to those of its tasks.
            state.time_limits.cancel(task)
    else:
        agent.deferred.pop(task, None)
        _restart_time_limit(state, task)
        command = task.command or state.jobs[task.job_id].command
        state.emit(Launch(task, command, task_environment(state, task)))


def _restart_time_limit(state: State, task: Task) -> None:
    """If it was put off. The launch moves with the deadline, as the limit is the span between."""
    if task.deadline_ms is not None and task not in state.time_limits and not task.kill_requested:
        task.deadline_ms += state.now_ms - task.launched_ms
        task.launched_ms = state.now_ms
        state.time_limits.set(task, task.deadline_ms)
        state.emit(Save(task))


def _must_wait(state: State, agent: Agent, task: Task) -> bool:
    shortage = Shortage(state.lender, agent, task.resources)
    leaving = [loan for loan in agent.loans.values() if loan.evicted]
    for victim in shortage.victims(leaving):
        evict(state, victim, "a firm task needs the room")
    offers.rescind_unsafe_loans(state, agent, "a firm task needs the room")
    follows = agent.tasks.get(task.executor_launch_id) in agent.deferred
    return agent.evicting > 0 and (follows or shortage.remains_without(()))


def evict(state: State, task: Task, why: str) -> None:
    """It may be dying already, in a grace period that is too long."""
    if not task.evicted:
        cause = Status(TaskState.KILLED, None, Reason.EVICTED, f"evicted because {why}")
        task.kill_cause = task.kill_cause if task.kill_requested else cause
        task.kill_requested = task.evicted = True
        state.agents.count_eviction(state.agents.by_id[task.agent_id], +1)
        state.emit(Save(task))
        send_kill(state, task)


def update(state: State, event: LaunchUpdated) -> None:
    agent = state.agents.by_id.get(event.agent_id)
    task = agent.tasks.get(event.launch_id) if agent else None
    if task and event.status.state is not TaskState.UNREACHABLE:  # That is for the master to say.
        task.usage = event.usage
        advance(state, task, event.status)
    if event.status.state.terminal:
        state.emit(Confirm(event.agent_id, event.launch_id))
        if agent and event.launch_id in agent.strays:
            state.agents.set_connected(agent, True, agent.strays - {event.launch_id})
            state.reopen(agent)


def advance(state: State, task: Task, status: Status) -> None:
    has_news = status.state is task.status.state is TaskState.RUNNING and status.details
    if status.state not in TRANSITIONS[task.status.state] and (
        not has_news or status == task.status
    ):
        return
    if status.state is TaskState.KILLED and task.kill_cause and status.reason != Reason.EVICTED:
        status = replace(task.kill_cause, exit_code=status.exit_code, details=status.details)
    state.task_counts[task.status.state] -= 1
    state.task_counts[status.state] += 1
    task.status = status
    if task.started_ms is None and shows_a_start(status):
        task.started_ms = state.now_ms
    if status.state is not TaskState.UNREACHABLE:
        # The launch will never be repeated. Later tasks must name a live executor's own command.
        is_compared = task.is_executor and not status.state.terminal
        task.command, task.details = task.command if is_compared else None, ""
    state.emit(Save(task))
    framework = state.frameworks.get(task.framework_id)
    if framework and not framework.info.runs_jobs and not task.is_executor:
        state.emit(SendUpdate(task.framework_id, task.name, status, task))
    if not status.state.terminal:
        notify_service(state, task)
        return
    task.ended_ms = state.now_ms
    state.emit(Ended(task, state.user_of(task)))
    _free(state, task, state.agents.by_id[task.agent_id])
    together = _leave_gang(state, task) if task.gang_id else [task]
    if framework is None:
        retire(state, task)
        return
    seat = framework.seat_of(task)
    seat.sorter.release(seat.node, task.resources.quantities)
    if framework.info.runs_jobs and together:
        state.runner_inbox.append(together)
    if task.is_executor:
        del framework.executors[task.agent_id, task.executor_id]
        state.emit(ExecutorEnded(task))
        retire(state, task)
    elif task.executor_id:
        stop_idle_executors(state, state.agents.by_id[task.agent_id])


def stop_idle_executors(state: State, agent: Agent) -> None:
    """They would keep a drain from ever ending."""
    if agent.drain:
        busy = {task.executor_launch_id for task in agent.tasks.values()}
        cause = Status(TaskState.KILLED, None, Reason.DRAINED, "its agent is draining")
        for task in agent.tasks.values():
            if task.is_executor and task.id not in busy:
                kill(state, task, cause)


def notify_service(state: State, task: Task) -> None:
    if task.job_id and (job := state.jobs[task.job_id]).service:
        state.jobs_due.set(job, state.now_ms)


def _free(state: State, task: Task, agent: Agent) -> None:
    del agent.tasks[task.id]
    state.give_back(agent, task.role, task.resources, task.revocable)
    state.time_limits.cancel(task)
    if agent.load:
        state.lender.notice(agent)
    if task.profile or any(task.id in each.summary.by_task for each in agent.load.values()):
        state.gate.review(agent)  # Its measured load leaves the estimate with it.
    if task.revocable:
        _end_loan(state, task, agent)
    else:
        state.agents.count_use(agent, task.resources, -1)
        agent.deferred.pop(task, None)
    end_outgrown_waits(agent)
    state.reopen(agent)


def _end_loan(state: State, task: Task, agent: Agent) -> None:
    del agent.loans[task.id]
    state.agents.count_eviction(agent, -task.evicted)
    if task.status.reason == Reason.EVICTED:
        state.evictions["master" if task.evicted else "agent"] += 1
        agent.evicted_ms = state.now_ms
        state.lender.notice(agent)
    deferred, agent.deferred = agent.deferred, {}
    for each in deferred:
        if not each.kill_requested:
            launch(state, each)


def _leave_gang(state: State, task: Task) -> list[Task]:
    """Return the whole gang, if this was the last of it."""
    gang = state.gangs[task.gang_id]
    gang.live -= 1
    if not gang.live:
        return state.gangs.pop(task.gang_id).members
    if task.status.state is not TaskState.FINISHED and not gang.failed:
        gang.failed = True
        message = f"stopped because its gang's task {task.name} ended as {task.status.state}"
        for member in gang.members:
            kill(state, member, Status(TaskState.KILLED, None, Reason.GANG_FAILED, message))
    return []


def enforce_time_limits(state: State) -> None:
    for task in state.time_limits.pop_due(state.now_ms):
        assert task.deadline_ms
        message = (
            f"it ran past its time limit of {format_duration(task.deadline_ms - task.launched_ms)}"
        )
        kill(state, task, Status(TaskState.KILLED, None, Reason.TIME_LIMIT, message))


def lose(state: State, task: Task, message: str) -> None:
    # Its end must start nothing that waited for it: that is lost too, or repeated after this.
    state.agents.by_id[task.agent_id].deferred.clear()
    advance(state, task, Status(TaskState.LOST, None, Reason.AGENT_LOST, message))


def ask_to_kill(state: State, event: KillAsked) -> None:
    task = state.framework(event.framework_id).tasks.get(event.task_name)
    if task is None or task.status.state.terminal:
        reconcile(state, Reconciled(event.framework_id, [event.task_name]))
    else:
        kill(state, task)


def kill(state: State, task: Task, cause: Status | None = None) -> None:
    """The wish is stored, and repeated whenever the agent registers.

    With no cause it is the owner's wish, which overrides the master's own.
    """
    if not task.status.state.terminal and (
        not task.kill_requested or (task.kill_cause and not cause)
    ):
        task.kill_requested, task.kill_cause = True, cause
        state.emit(Save(task))
        send_kill(state, task)


def send_kill(state: State, task: Task) -> None:
    grace_ms = state.settings.lending.grace_ms if task.evicted else None
    state.emit(Kill(task.agent_id, task.id, grace_ms))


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


def forget_old(state: State) -> None:
    before_ms = state.now_ms - state.settings.keep_for_ms
    while (task := next(iter(state.past_tasks.values()), None)) and (
        task.ended_ms or 0
    ) < before_ms:
        forget(state, task)


def forget(state: State, task: Task) -> None:
    del state.tasks[task.id], state.past_tasks[task.id]
    if task.job_id:
        del state.job_tasks[task.job_id][task.index]
    state.emit(Forget(task))
