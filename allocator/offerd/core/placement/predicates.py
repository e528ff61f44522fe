"""Each predicate counts how many tasks fit on every agent, and can say why none does."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from offerd.core.books.parties import Agent
from offerd.core.books.table import Columns, Counts
from offerd.core.gate.gate import headroom_milli
from offerd.core.gate.load import GATED
from offerd.core.names import is_within
from offerd.core.placement.ask import Ask
from offerd.core.resources import Resources, describe, split_key
from offerd.core.state import State

ANY_NUMBER = 2**40


class Predicate(ABC):
    name: str
    by_amount = False  # Its count depends on what is free, so taking an offer back can change it.

    @abstractmethod
    def count(self, state: State, ask: Ask) -> Counts | None:
        """How many tasks each row can take, or None for no opinion."""

    @abstractmethod
    def why(self, state: State, ask: Ask, agent: Agent) -> str:
        """The reason for a zero, with figures."""

    @abstractmethod
    def advice(self, state: State, ask: Ask, agents: Sequence[Agent]) -> str:
        """What would help on these agents, all of which it rejects."""


class Connected(Predicate):
    name = "disconnected"

    def count(self, state: State, ask: Ask) -> Counts:
        return _only(state.agents.flags.of("connected"))

    def why(self, state: State, ask: Ask, agent: Agent) -> str:
        return "not connected to the master"

    def advice(self, state: State, ask: Ask, agents: Sequence[Agent]) -> str:
        return "Start the disconnected agents again, or check their link to the master."


class EnoughResources(Predicate):
    name = "resources"

    def count(self, state: State, ask: Ask) -> Counts:
        return _times(state.agents.unused, ask.shape)

    def why(self, state: State, ask: Ask, agent: Agent) -> str:
        if name := _short(state.agents.total, ask.shape, agent):
            has = describe(name, state.agents.total.of(name)[agent.slot].item())
            return f"too small: has {has}, and the task needs {_need(ask, name)}"
        name = _short(state.agents.unused, ask.shape, agent)
        free = describe(name, state.agents.unused[name][agent.slot].item())
        return f"busy: {free} free, and the task needs {_need(ask, name)}"

    def advice(self, state: State, ask: Ask, agents: Sequence[Agent]) -> str:
        total = state.agents.total
        if _times(total, ask.shape).any():
            busy = any(not _short(total, ask.shape, agent) for agent in agents)
            return "Wait for running tasks to end, or ask for less." if busy else ""
        largest = {name: total.of(name).max().item() for name in ask.shape.counts}
        beyond = [name for name, milli in ask.shape.counts.items() if milli > largest[name]]
        if not beyond:
            return "No one agent has all of this at once: ask for less, or add an agent that does."
        most = " and ".join(describe(name, largest[name]) for name in beyond)
        return f"No agent has more than {most}: ask for less, or add a larger agent."


class NotOnOffer(Predicate):
    name = "offered"
    by_amount = True

    def count(self, state: State, ask: Ask) -> Counts | None:
        return _times(state.agents.free, ask.shape) if state.offers else None

    def why(self, state: State, ask: Ask, agent: Agent) -> str:
        holders = sorted({offer.seat.framework.info.name for offer in agent.offers.values()})
        return f"on offer to {', '.join(holders)}"

    def advice(self, state: State, ask: Ask, agents: Sequence[Agent]) -> str:
        settings = state.settings
        return (
            f"Wait for the offers to be answered: a request takes a classic one back after "
            f"{settings.take_back_after_ms / 1000:g} s, and any expires after "
            f"{settings.offer_timeout_ms / 1000:g} s."
        )


class NotReserved(Predicate):
    name = "reservation"
    by_amount = True

    def count(self, state: State, ask: Ask) -> Counts | None:
        table, needs = state.agents, ask.shape.counts
        usable: dict[str, Counts] = {}
        for key, column in table.reserved.items():
            name, owner = split_key(key)
            if name in needs and not is_within(ask.role, owner):
                usable[name] = usable.get(name, table.free[name]) - column
        counts = [column // needs[name] for name, column in usable.items()]
        return reduce(np.minimum, counts) if counts else None

    def why(self, state: State, ask: Ask, agent: Agent) -> str:
        return f"the rest is reserved: {agent.free.without(agent.free.usable_by(ask.role))}"

    def advice(self, state: State, ask: Ask, agents: Sequence[Agent]) -> str:
        return "Run in a role that holds the reservation, or in one beneath it."


class PortsFree(Predicate):
    """For a task that names the very ports, or items of a set, that it needs."""

    name = "ports"
    by_amount = True

    def count(self, state: State, ask: Ask) -> Counts | None:
        if not ask.shape.discrete:
            return None
        named = Resources({}, ask.shape.discrete)
        rows = state.agents.rows
        return np.array([bool(row and row.free.contains(named)) for row in rows], np.int64)

    def why(self, state: State, ask: Ask, agent: Agent) -> str:
        return f"{Resources({}, ask.shape.discrete).without(agent.free)} is not free"

    def advice(self, state: State, ask: Ask, agents: Sequence[Agent]) -> str:
        return "Ask for a number of ports (ports:2) rather than for certain ones."


class NotFiltered(Predicate):
    name = "filter"

    def count(self, state: State, ask: Ask) -> Counts | None:
        return _all_but(state, ask.seat.filtered) if ask.seat else None

    def why(self, state: State, ask: Ask, agent: Agent) -> str:
        return "the framework declined it with a filter"

    def advice(self, state: State, ask: Ask, agents: Sequence[Agent]) -> str:
        return "Revive the framework to clear its filters."


class HasTurn(Predicate):
    name = "turn"

    def count(self, state: State, ask: Ask) -> Counts | None:
        return _all_but(state, ask.seat.yielded) if ask.seat else None

    def why(self, state: State, ask: Ask, agent: Agent) -> str:
        return "the framework left its last offer unused, so others go first"

    def advice(self, state: State, ask: Ask, agents: Sequence[Agent]) -> str:
        return "Launch on offers, and promptly."


class WithinRisk(Predicate):
    name = "gate"
    by_amount = True

    def count(self, state: State, ask: Ask) -> Counts | None:
        table, counts = state.agents, []
        for name in GATED:
            if table.withheld.of(name).any():
                headroom = table.free.of(name) - table.withheld[name]
                need = ask.shape.scalars.get(name)
                counts.append(np.maximum(headroom, 0) // need if need else _only(headroom >= 0))
        return reduce(np.minimum, counts) if counts else None

    def why(self, state: State, ask: Ask, agent: Agent) -> str:
        needs = ask.shape.scalars
        name = next(name for name in GATED if headroom_milli(agent, name) < needs.get(name, 0))
        estimate, budget = state.gate.estimate(agent, name), state.gate.budgets[name]
        assert estimate
        risk = state.gate.risk(agent, name, estimate, needs.get(name, 0))
        return (
            f"{name} would pass {budget.threshold:.0%} with risk {risk:.2f}, over the budget of "
            f"{budget.risk:g} ({estimate.uncovered / estimate.capacity:.0%} of the host is in "
            "use beyond what tasks asked for)"
        )

    def advice(self, state: State, ask: Ask, agents: Sequence[Agent]) -> str:
        best = max(agents, key=lambda agent: min(_safe_part(ask, agent, name) for name in GATED))
        if min(_safe_part(ask, best, name) for name in GATED) <= 0:
            return "Wait for the load to fall, or stop what else runs on those hosts."
        short = [name for name in GATED if _safe_part(ask, best, name) < 1]
        safe = " and ".join(describe(name, headroom_milli(best, name)) for name in short)
        return f"Wait for the load to fall, or ask for at most {safe}."


# An agent is rejected by the first that gives it zero, so the most lasting causes come first.
PREDICATES: tuple[Predicate, ...] = (
    Connected(),
    EnoughResources(),
    NotFiltered(),
    NotOnOffer(),
    NotReserved(),
    PortsFree(),
    HasTurn(),
    WithinRisk(),
)


def count_fits(state: State, ask: Ask) -> list[tuple[Predicate, Counts]]:
    opinions = ((predicate, predicate.count(state, ask)) for predicate in PREDICATES)
    return [(predicate, counts) for predicate, counts in opinions if counts is not None]


def capacity(fits: Sequence[tuple[Predicate, Counts]]) -> Counts:
    return reduce(np.minimum, (counts for _, counts in fits))


def rejections(
    state: State, fits: Sequence[tuple[Predicate, Counts]]
) -> Iterator[tuple[Predicate, NDArray[np.intp]]]:
    """Each predicate that is the first to reject some agents, with their rows."""
    remaining = state.agents.flags.of("present")
    for predicate, counts in fits:
        rejected = remaining & (counts == 0)
        if rejected.any():
            yield predicate, np.flatnonzero(rejected)
            remaining = remaining & ~rejected


def _times(columns: Columns, shape: Resources) -> Counts:
    """How many times `shape` goes into each row."""
    counts: list[Counts] = [columns.of(name) // need for name, need in shape.counts.items()]
    return reduce(np.minimum, counts)


def _only(allowed: NDArray[np.bool_]) -> Counts:
    return np.where(allowed, ANY_NUMBER, 0)


def _all_but(state: State, agents: Collection[Agent]) -> Counts | None:
    if not agents:
        return None
    counts = np.full(len(state.agents.rows), ANY_NUMBER)
    counts[[agent.slot for agent in agents]] = 0
    return counts


def _short(columns: Columns, shape: Resources, agent: Agent) -> str:
    """The first resource that falls short on `agent`, if any does."""
    needs = shape.counts
    return next((name for name in needs if columns.of(name)[agent.slot] < needs[name]), "")


def _need(ask: Ask, name: str) -> str:
    return describe(name, ask.shape.counts[name]).removesuffix(f" {name}")


def _safe_part(ask: Ask, agent: Agent, name: str) -> float:
    """The part of the task's need that the gate would let through."""
    headroom, need = headroom_milli(agent, name), ask.shape.scalars.get(name)
    return headroom / need if need else float(headroom >= 0)
