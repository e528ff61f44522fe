"""The question that placement answers."""

from collections.abc import Hashable
from dataclasses import dataclass

from offerd.core.books.parties import Agent, Seat
from offerd.core.gate.gate import headroom_milli
from offerd.core.resources import Resources, take
from offerd.core.state import State


@dataclass(frozen=True, slots=True)
class Ask:
    """Where can tasks of this shape go, in this role?"""

    shape: Resources
    role: str
    seat: Seat | None = None  # None for a hypothetical task.

    def key(self, state: State) -> Hashable:
        """Asks with one key have one answer, and share a scan."""
        seat = self.seat
        return (
            self.shape,
            self.role if state.agents.reserved else None,
            seat if seat and (seat.filtered or seat.yielded) else None,
        )

    def cut(self, agent: Agent) -> Resources | None:
        """One task's resources on `agent`, if the books and the gate leave room for it."""
        for name in agent.withheld:
            if headroom_milli(agent, name) < self.shape.scalars.get(name, 0):
                return None
        free = agent.free.usable_by(self.role) if agent.has_reservations else agent.free
        return take(free, self.shape)
