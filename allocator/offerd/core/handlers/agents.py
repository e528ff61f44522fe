"""Agents come, report their load, and go."""

from offerd.core.books.parties import Agent
from offerd.core.books.records import AgentInfo, Drain
from offerd.core.books.refusals import end_waits
from offerd.core.books.table import own_part
from offerd.core.effects import Forget, Kill, Save
from offerd.core.events import (
    AgentDisconnected,
    AgentRegistered,
    AgentRemoved,
    Drained,
    LoadReported,
    Undrained,
)
from offerd.core.gate.load import GATED
from offerd.core.handlers import offers, tasks
from offerd.core.names import check_name
from offerd.core.resources import EMPTY, Resources, split_key
from offerd.core.state import State
from offerd.core.status import TaskState
from offerd.errors import Conflict, Invalid


def register(state: State, event: AgentRegistered) -> None:
    info, known = event.info, set(event.launch_ids)
    agent = state.agents.by_id.get(info.id)
    namesake = state.agents.by_name.get(info.name)
    _check(info, agent, namesake, known)
    if pooled := state.agents.pools.resources & info.resources.counts.keys():
        raise Invalid(f"{min(pooled)} is a shared pool, so agent {info.name!r} cannot have its own")
    if namesake and namesake is not agent:
        remove(state, namesake, "another agent took its name")
    if agent is None:
        agent = add(state, info)
        state.emit(Save(info))
    else:
        _reconcile(state, agent, known)
        if info != agent.info:
            _redescribe(state, agent, info)
    for launch_id in event.launch_ids:
        if launch_id not in agent.tasks:
            state.emit(Kill(info.id, launch_id))  # It would use what the books show as free.
    state.absent_agents.cancel(agent)
    state.agents.set_connected(agent, True)
    state.reopen(agent)


def _check(info: AgentInfo, agent: Agent | None, namesake: Agent | None, known: set[str]) -> None:
    check_name("agent id", info.id)
    check_name("agent name", info.name)
    if not info.resources:
        raise Invalid(f"agent {info.name!r} has no resources")
    if namesake and namesake is not agent and namesake.connected:
        raise Conflict(f"an agent named {info.name!r} is connected already; choose another --name")
    booked = _still_booked(agent, known) if agent else EMPTY
    if not info.resources.contains(booked):
        raise Invalid(
            f"agent {info.name!r} cannot shrink to {info.resources} while its tasks hold {booked}"
        )


def _still_booked(agent: Agent, known: set[str]) -> Resources:
    staying = (
        own_part(agent, task.resources)
        for task in agent.tasks.values()
        if task.id in known or task.status.state is TaskState.STAGING
    )
    return sum(staying, EMPTY)


def add(state: State, info: AgentInfo) -> Agent:
    agent = state.agents.add(info)
    state.sorter.add_total(info.resources.quantities)
    state.gate.review(agent)
    _notice_reservations(state, info)
    return agent


def _notice_reservations(state: State, info: AgentInfo) -> None:
    for key in info.resources.reserved.sizes if info.resources.has_reservations else ():
        state.quota.notice_reservations(split_key(key)[1])


def _reconcile(state: State, agent: Agent, known: set[str]) -> None:
    """The agent is the truth about what runs; orders that it may have missed are repeated."""
    for task in list(agent.tasks.values()):
        if task.id not in known and task.status.state is TaskState.RUNNING:
            tasks.lose(state, task, f"agent {agent.info.name} came back without it")
        elif task.kill_requested:
            state.emit(Kill(agent.info.id, task.id))
        elif task.id not in known:
            tasks.launch(state, task)


def _redescribe(state: State, agent: Agent, info: AgentInfo) -> None:
    _rescind_offers(state, agent, "its agent changed")
    state.filters.clear_agent(agent)  # What was declined is not what is there now.
    state.sorter.remove_total(agent.info.resources.quantities)
    state.sorter.add_total(info.resources.quantities)
    before = agent.info
    state.agents.describe(agent, info)
    _notice_reservations(state, before)
    _notice_reservations(state, info)
    state.gate.review(agent)
    state.emit(Save(info))


def report_load(state: State, event: LoadReported) -> None:
    agent = state.agents.by_id.get(event.agent_id)
    summaries = event.summaries
    sound = all(name in GATED and each.well_formed for name, each in summaries.items())
    if agent and sound and (event.contention is None or event.contention.well_formed):
        agent.contention, agent.busy_gpus = event.contention, event.busy_gpus
        for name, summary in summaries.items():
            state.gate.record(agent, name, summary, state.now_ms)
        review_load(state, agent)


def review_load(state: State, agent: Agent) -> None:
    if state.gate.review(agent):
        state.gained[agent] = None
    elif state.holds.agents and agent in state.holds.agents.tasks:
        state.demand_changed = True  # It may have become too loaded to be worth holding.


def drain(state: State, event: Drained) -> None:
    agent = state.agents.by_id[event.agent_id]
    record = Drain(event.agent_id, event.reason and check_name("reason", event.reason))
    state.agents.set_drain(agent, record)
    _rescind_offers(state, agent, "its agent is draining")
    state.emit(Save(record))


def undrain(state: State, event: Undrained) -> None:
    agent = state.agents.by_id[event.agent_id]
    if agent.drain:
        state.emit(Forget(agent.drain))
        state.agents.set_drain(agent, None)
        state.reopen(agent)


def disconnect(state: State, event: AgentDisconnected) -> None:
    agent = state.agents.by_id.get(event.agent_id)
    if agent and agent.connected:
        _rescind_offers(state, agent, "its agent disconnected")
        await_return(state, agent)


def await_return(state: State, agent: Agent) -> None:
    state.agents.set_connected(agent, False)
    state.absent_agents.set(agent, state.now_ms + state.settings.agent_timeout_ms)


def remove_on_request(state: State, event: AgentRemoved) -> None:
    agent = state.agents.by_id[event.agent_id]
    if agent.connected:
        raise Invalid(f"agent {agent.info.name!r} is connected; stop it first")
    remove(state, agent, event.reason)


def remove(state: State, agent: Agent, reason: str) -> None:
    """Forget an agent that is disconnected."""
    for task in list(agent.tasks.values()):
        tasks.lose(state, task, f"agent {agent.info.name} is gone: {reason}")
    state.filters.clear_agent(agent)
    end_waits(agent)
    for framework in state.frameworks.values():
        for seat in framework.seats.values():
            seat.forget_declines(agent)
    undrain(state, Undrained(agent.info.id))
    state.gained.pop(agent, None)
    state.cooling.pop(agent, None)
    state.absent_agents.cancel(agent)
    state.gate.forget(agent)
    state.sorter.remove_total(agent.info.resources.quantities)
    state.agents.remove(agent)
    _notice_reservations(state, agent.info)
    state.emit(Forget(agent.info))


def _rescind_offers(state: State, agent: Agent, reason: str) -> None:
    state.demand_changed = True  # A hold on the agent must move.
    for offer in list(agent.offers.values()):
        offers.rescind(state, offer, reason)
