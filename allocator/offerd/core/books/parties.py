"""Agents and frameworks, and the offers between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import attrgetter

from sortedcontainers import SortedKeyList

from offerd.core.books.records import AgentInfo, FrameworkInfo, Request, Task
from offerd.core.gate.load import Measurement
from offerd.core.resources import Resources
from offerd.core.sorter import Node


@dataclass(eq=False, slots=True, repr=False)
class Agent:
    info: AgentInfo
    slot: int  # Its row in the columns.
    free: Resources  # Neither offered nor used.
    has_reservations: bool
    connected: bool = False
    changed_at: int = 0  # The table's change count when `free` last changed.
    tasks: dict[str, Task] = field(default_factory=dict)  # The live ones.
    offers: dict[str, Offer] = field(default_factory=dict)
    load: dict[str, Measurement] = field(default_factory=dict)
    withheld: dict[str, int] = field(default_factory=dict)  # By the gate, where it is not zero.
    filters: dict[Seat, Resources] = field(default_factory=dict)  # What each seat declined.
    filters_checked: Resources | None = None  # The `free` that they were last compared with.
    offers_made: int = 0
    turns: dict[Seat, int] = field(default_factory=dict)  # Each waits until `offers_made` is this.

    @property
    def state(self) -> str:
        return "active" if self.connected else "disconnected"

    @property
    def reported_ms(self) -> int | None:
        return max((each.received_ms for each in self.load.values()), default=None)

    def __repr__(self) -> str:
        return f"<Agent {self.info.name}>"


@dataclass(eq=False, slots=True, repr=False)
class Framework:
    info: FrameworkInfo
    connected: bool = False
    seats: dict[str, Seat] = field(default_factory=dict)  # By role.
    requests: dict[str, Request] = field(default_factory=dict)
    offers: dict[str, Offer] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)  # Live or unacknowledged, by name.

    def __repr__(self) -> str:
        return f"<Framework {self.info.name}>"


@dataclass(eq=False, slots=True, repr=False)
class Seat:
    """A framework in one of its roles: what the sorter orders, and what offers go to."""

    framework: Framework
    role: str
    node: Node[Seat] = field(init=False)
    suppressed: bool = False
    waiting: SortedKeyList[Request, int] = field(
        default_factory=lambda: SortedKeyList(key=attrgetter("serial"))
    )
    declines: dict[Agent, int] = field(default_factory=dict)  # In a row, with no launch between.
    most_declined: dict[Agent, Resources] = field(default_factory=dict)  # Since a launch or revive.
    filtered: set[Agent] = field(default_factory=set)  # Where a filter covers all that is free.
    yielded: dict[Agent, bool] = field(default_factory=dict)  # True: a revive does not end it.

    @property
    def pending(self) -> int:
        """Tasks that are declared and not launched."""
        requests = (each for each in self.framework.requests.values() if each.role == self.role)
        return sum(max(request.total - request.launched, 0) for request in requests)

    @property
    def wants_offers(self) -> bool:
        framework = self.framework
        wants = bool(self.waiting) if framework.info.declares_requests else not self.suppressed
        return framework.connected and wants

    def forget_declines(self, agent: Agent) -> None:
        self.declines.pop(agent, None)
        self.most_declined.pop(agent, None)

    def __repr__(self) -> str:
        return f"<Seat {self.framework.info.name} in {self.role}>"


@dataclass(eq=False, slots=True)
class Offer:
    id: str
    seat: Seat
    agent: Agent
    resources: Resources
    books: Resources  # What a filter will cover: the gate may have cut `resources` below it.
    made_ms: int
    request: Request | None = None  # None in a classic offer.
    task_count: int = 0
