"""Evicts the loans of frameworks that are far ahead, for one that has waited past `patience`."""

from collections.abc import Iterator
from itertools import islice

from offerd.core.books.parties import Agent, Seat
from offerd.core.books.records import Task
from offerd.core.gate.load import GATED
from offerd.core.handlers import tasks
from offerd.core.lending.victims import worth
from offerd.core.placement.ask import Ask
from offerd.core.placement.predicates import eligible
from offerd.core.placement.query import Query
from offerd.core.state import State

_MOST_TASKS = 2048  # That room is made for at a time.


def rebalance(state: State, ask: Ask) -> bool:
    """Return whether anything was evicted. No victim's owner ends up behind the one who waits."""
    assert ask.seat
    assert ask.request
    sorter, node, needs = state.loan_sorter, ask.seat.node, ask.shape.quantities
    ask.request.rebalanced_ms = state.now_ms
    wanted = min(ask.request.unplaced, _MOST_TASKS)
    plan = list(islice(_places(state, Query(state, ask)), wanted))
    for victims in plan:  # The sorter has counted each place as taken.
        sorter.release(node, needs)
        for task in victims:
            sorter.allocate(_seat_of(state, task).node, task.resources.quantities)
    victims = [task for place in plan[: len(plan) - len(plan) % ask.at_once] for task in place]
    for task in victims:
        tasks.evict(state, task, f"{ask.seat.framework.info.name} is far behind, and has waited")
    return bool(victims)


def _places(state: State, query: Query) -> Iterator[list[Task]]:
    """For each task that could be placed, who must go for it."""
    allowed, sorter = eligible(query), state.loan_sorter

    def is_movable(task: Task) -> bool:
        return not task.kill_requested and _seat_of(state, task) is not query.seat

    def share(task: Task) -> float:
        return sorter.dominant_share(_seat_of(state, task).node)

    hosts = (agent for agent in state.agents if agent.loans and allowed[agent.slot])
    movable = {
        agent: sorted(loans, key=lambda task: (-share(task), -task.launched_ms))
        for agent in hosts
        if not agent.evicting and (loans := list(filter(is_movable, agent.loans.values())))
    }
    for agent in sorted(movable, key=lambda agent: -share(movable[agent][0])):
        yield from _places_on(state, query, agent, movable[agent])


def _places_on(state: State, query: Query, agent: Agent, loans: list[Task]) -> Iterator[list[Task]]:
    assert query.seat
    sorter, node, needs = state.loan_sorter, query.seat.node, query.shape.counts
    outlooks = {name: state.lender.outlook(agent, name) for name in GATED}
    room: dict[str, float] = {name: state.lender.lendable(agent, name) for name in needs}
    while not query.shape.discrete and not query.is_crowded(agent):
        victims = []
        sorter.allocate(node, query.shape.quantities)
        for task in list(loans):
            frees = {name: worth(outlooks.get(name), task, name) for name in needs}
            if not any(frees[name] and room[name] < need for name, need in needs.items()):
                continue
            owner = _seat_of(state, task).node
            sorter.release(owner, task.resources.quantities)
            if sorter.is_behind(node, owner):
                victims.append(task)
                loans.remove(task)
                room = {name: room[name] + frees[name] for name in needs}
            else:
                sorter.allocate(owner, task.resources.quantities)
        if any(room[name] < need for name, need in needs.items()):
            sorter.release(node, query.shape.quantities)
            for task in victims:
                sorter.allocate(_seat_of(state, task).node, task.resources.quantities)
            return
        room = {name: room[name] - need for name, need in needs.items()}
        if query.tally:
            query.tally.add(agent)
        yield victims


def _seat_of(state: State, task: Task) -> Seat:
    return state.frameworks[task.framework_id].seat_of(task)
