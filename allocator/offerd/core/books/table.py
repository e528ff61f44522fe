"""The agents, with their numbers in NumPy columns so that a predicate takes them all at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offerd.core.books.parties import Agent
from offerd.core.books.records import AgentInfo
from offerd.core.resources import EMPTY, Resources

Counts = NDArray[np.int64]


class Columns(dict[str, NDArray[Any]]):
    """A column for each name. Writing to a new name adds one; reading with `of` does not."""

    def __init__(self, dtype: type) -> None:
        self._zeros: NDArray[Any] = np.zeros(0, dtype)

    def __missing__(self, name: str) -> NDArray[Any]:
        column = self[name] = self._zeros.copy()
        return column

    def of(self, name: str) -> NDArray[Any]:
        return self.get(name, self._zeros)

    def grow(self, rows: int) -> None:
        self._zeros = np.pad(self._zeros, (0, rows))
        self.update({name: np.pad(column, (0, rows)) for name, column in self.items()})


class AgentTable:
    """A spare row is all zeros, so nothing fits there. Amounts are in thousandths."""

    def __init__(self) -> None:
        self.by_id: dict[str, Agent] = {}
        self.by_name: dict[str, Agent] = {}
        self.rows: list[Agent | None] = []
        self.changes = 0
        self.total = Columns(np.int64)
        self.unused = Columns(np.int64)  # The total, less what tasks have booked.
        self.free = Columns(np.int64)  # That, less what is on offer.
        self.reserved = Columns(np.int64)  # The free part of each reservation, by key.
        self.withheld = Columns(np.int64)  # What the gate keeps back.
        # The gate's mu is `mu_when_full - free * mu_per_milli`, so a booking is charged at once.
        self.mu_when_full = Columns(np.float64)
        self.mu_per_milli = Columns(np.float64)
        self.sigma = Columns(np.float64)
        self.flags = Columns(np.bool_)  # "present", "connected", and "measured" by the gate.
        self._spare: list[int] = []
        self._grow()

    def __iter__(self) -> Iterator[Agent]:
        return iter(self.by_id.values())

    def __len__(self) -> int:
        return len(self.by_id)

    def at(self, slot: int) -> Agent:
        agent = self.rows[slot]
        assert agent is not None
        return agent

    def add(self, info: AgentInfo) -> Agent:
        if not self._spare:
            self._grow()
        agent = Agent(info, self._spare.pop(), EMPTY, has_reservations=False)
        self.rows[agent.slot] = self.by_id[info.id] = self.by_name[info.name] = agent
        self.flags["present"][agent.slot] = True
        self.describe(agent, info)
        return agent

    def describe(self, agent: Agent, info: AgentInfo) -> None:
        """Take on a new name or new resources. The agent has no offers out."""
        del self.by_name[agent.info.name]
        self.by_name[info.name] = agent
        self._clear(agent, self.total, self.unused, self.free, self.reserved)
        agent.info, agent.free = info, EMPTY
        agent.has_reservations = info.resources.has_reservations
        for name, milli in info.resources.counts.items():
            self.total[name][agent.slot] = self.unused[name][agent.slot] = milli
        self.give_back(agent, info.resources)
        for task in agent.tasks.values():
            self.set_aside(agent, task.resources)
            self.count_use(agent, task.resources, +1)

    def remove(self, agent: Agent) -> None:
        self._clear(agent, *self._all_columns())
        del self.by_id[agent.info.id], self.by_name[agent.info.name]
        self.rows[agent.slot] = None
        self._spare.append(agent.slot)

    def set_connected(self, agent: Agent, connected: bool) -> None:
        agent.connected = self.flags["connected"][agent.slot] = connected

    def set_aside(self, agent: Agent, resources: Resources) -> None:
        agent.free -= resources
        self._mirror(agent, resources)

    def give_back(self, agent: Agent, resources: Resources) -> None:
        agent.free += resources
        self._mirror(agent, resources)

    def count_use(self, agent: Agent, resources: Resources, sign: int) -> None:
        """Note that a task took (+1), or left (-1), resources that are set aside."""
        for name, milli in resources.counts.items():
            self.unused[name][agent.slot] -= sign * milli

    def _mirror(self, agent: Agent, changed: Resources) -> None:
        agent.changed_at = self.changes = self.changes + 1
        slot, columns, free = agent.slot, self.free, agent.free.counts
        for name in changed.counts:
            columns[name][slot] = free.get(name, 0)
        if agent.has_reservations:
            sizes = agent.free.sizes
            for key in changed.reserved.sizes:
                self.reserved[key][slot] = sizes.get(key, 0)

    def _all_columns(self) -> list[Columns]:
        return [value for value in vars(self).values() if isinstance(value, Columns)]

    def _clear(self, agent: Agent, *groups: Columns) -> None:
        for columns in groups:
            for column in columns.values():
                column[agent.slot] = 0

    def _grow(self) -> None:
        rows, more = len(self.rows), max(8, len(self.rows) // 4)
        for columns in self._all_columns():
            columns.grow(more)
        self.rows += [None] * more
        self._spare += reversed(range(rows, rows + more))
