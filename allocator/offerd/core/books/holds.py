"""Room that is kept for a request that has waited too long.

A hold binds those who come after its request in DRF order, its own framework included.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field

from offerd.core.books.openings import Openings
from offerd.core.books.parties import Agent, Seat
from offerd.core.books.pools import Pool
from offerd.core.books.records import Request
from offerd.core.resources import EMPTY, Quantities, Resources, cap


@dataclass(eq=False, slots=True)
class AgentHold:
    seat: Seat
    request: Request
    each: Quantities  # What one task needs of its agent.
    tasks: Mapping[Agent, int]  # How many it is to have on each.
    pools: Mapping[Pool, int]  # Thousandths of each.
    ready_ms: int | None  # When the room will be free at the latest, if time limits tell.
    total: Quantities
    since_ms: int  # When it came to keep these very places.
    openings: Mapping[Agent, Openings] = field(repr=False)  # The next plan starts from these.
    identity: Hashable = field(init=False)  # Equal for holds that keep the same room.

    def __post_init__(self) -> None:
        self.identity = self.request, frozenset(self.tasks.items())

    def lets_backfill(self, now_ms: int, time_limit_ms: int | None) -> bool:
        if self.ready_ms is None or time_limit_ms is None:
            return False
        return now_ms + time_limit_ms <= self.ready_ms

    def milli(self, agent: Agent, name: str) -> int:
        return self.tasks.get(agent, 0) * self.each.get(name, 0)

    def kept_on(self, agent: Agent) -> Resources:
        """What the request would take of the agent now."""
        if agent not in self.tasks or not agent.free:
            return EMPTY
        kept = agent.free.usable_by(self.seat.role) if agent.has_reservations else agent.free
        for name in list(kept.counts):
            kept = cap(kept, name, self.milli(agent, name))
        return kept


@dataclass(eq=False, slots=True)
class LimitHold:
    """The room under a role's limit, which smaller tasks would otherwise keep taking."""

    seat: Seat
    request: Request
    role: str
    resource: str


@dataclass(frozen=True, slots=True)
class Holds:
    agents: AgentHold | None = None  # One at a time, so that holds never wait for each other.
    limits: Mapping[tuple[str, str], LimitHold] = field(default_factory=dict)  # By role, resource.

    def __bool__(self) -> bool:
        return bool(self.agents or self.limits)

    def of(self, requests: Container[Request]) -> Holds:
        """Only those kept for these requests."""
        return Holds(
            self.agents if self.agents and self.agents.request in requests else None,
            {key: hold for key, hold in self.limits.items() if hold.request in requests},
        )


NO_HOLDS = Holds()
