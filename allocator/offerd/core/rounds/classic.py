"""Classic offers: all that is free, safe and promised to nobody else on one agent."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import filterfalse

from offerd.core.books.holds import AgentHold, Holds
from offerd.core.books.parties import Agent, Offer, Seat
from offerd.core.constraints import OfferConstraints
from offerd.core.gate.gate import headroom_milli
from offerd.core.gate.load import GATED
from offerd.core.handlers import offers
from offerd.core.names import is_within, lineage
from offerd.core.placement.scores import buckets
from offerd.core.policy.quota import UNBOUNDED, Allowance
from offerd.core.resources import Quantities, Resources, cap, split_key
from offerd.core.state import State

Queue = OrderedDict[Agent, None]


class ClassicOffers:
    """Hands out the open agents during one pass."""

    def __init__(self, state: State, open_agents: list[Agent]) -> None:
        self.made: list[Offer] = []
        self.held_back = False  # By quota or a hold, which can end with no change on the agent.
        self._state = state
        self._open = open_agents
        self._owners = {split_key(key)[1] for key in state.agents.reserved}
        # Seats that would get the same cut of an agent share a queue, and learn together that an
        # agent has nothing for them.
        self._queues: dict[Hashable, Queue] = {}
        self._seats: dict[Seat, tuple[Queue, Resources]] = {}

    def serve(self, seat: Seat, holds: Holds, only_if_owed: bool) -> bool:
        """Offer `seat` one agent, if there is any that it may have."""
        state = self._state
        if only_if_owed and not state.quota.is_owed(seat.role, GATED):
            return False
        queue, minimum = self._seats.get(seat) or self._join(seat)
        allowance = self._allowance(seat, holds) if queue else UNBOUNDED
        if allowance is not UNBOUNDED and not self._may_be_useful(seat, allowance):
            self.held_back = True
            return False
        spent, cut = [], None
        for agent in _allowed(queue, seat):
            cut = whole = self._cut(agent, seat, minimum, holds.on(agent))
            if whole and allowance is not UNBOUNDED and (cut := allowance.trim(whole)) != whole:
                self.held_back = True  # The rest stays in the queue for others.
                cut = cut if cut and self._is_useful(seat, cut.quantities) else None
            else:
                spent.append(agent)
            if cut:
                self.made.append(offers.make(state, seat, agent, cut, None))
                break
        for agent in spent:
            del queue[agent]
        return bool(cut)

    def _join(self, seat: Seat) -> tuple[Queue, Resources]:
        minimum = seat.framework.info.minimum_offer
        if minimum is None:
            minimum = self._state.settings.minimum_offer
        owners = frozenset(owner for owner in self._owners if is_within(seat.role, owner))
        key = minimum, owners, seat.offer_constraints
        if key not in self._queues:
            self._queues[key] = OrderedDict.fromkeys(self._in_order(seat.offer_constraints))
        self._seats[seat] = self._queues[key], minimum
        return self._seats[seat]

    def _in_order(self, wanted: OfferConstraints) -> list[Agent]:
        # In a fixed order, each seat would meet all the agents that it declined before first.
        self._state.random.shuffle(self._open)
        if wanted == OfferConstraints():
            return self._open
        attributes = self._state.agents.attributes
        allowed = attributes.meeting_any(wanted.any_of).tolist()
        prefer, avoid = (
            list(map(attributes.meeting, each)) for each in (wanted.prefer, wanted.avoid)
        )
        ranks = buckets(len(allowed), prefer, avoid).tolist()
        agents = [agent for agent in self._open if allowed[agent.slot]]
        return sorted(agents, key=lambda agent: -ranks[agent.slot])

    def _allowance(self, seat: Seat, holds: Holds) -> Allowance:
        allowance = self._state.quota.allowance(seat.role, holds)
        if holds.limits:
            kept = {name: 0 for role, name in holds.limits if role in lineage(seat.role)}
            return Allowance({**allowance.in_all, **kept}, {**allowance.unreserved, **kept})
        return allowance

    def _may_be_useful(self, seat: Seat, allowance: Allowance) -> bool:
        """False spares a role at its limit a look at every agent."""
        most = allowance.in_all if self._owners else allowance.unreserved
        names = [
            *GATED,
            *(seat.framework.info.minimum_offer or self._state.settings.minimum_offer).scalars,
        ]
        return self._is_useful(seat, {name: most.get(name, 2**62) for name in names})

    def _is_useful(self, seat: Seat, amounts: Quantities) -> bool:
        """What was cut down must keep both CPU and memory, unless the framework says otherwise."""
        if (own := seat.framework.info.minimum_offer) is not None:
            return meets(own, amounts)
        least, total = self._state.settings.minimum_offer.scalars, self._state.agents.total
        return all(amounts.get(name, 0) >= least.get(name, 1) for name in GATED if name in total)

    def _cut(
        self, agent: Agent, seat: Seat, minimum: Resources, hold: AgentHold | None
    ) -> Resources | None:
        cut = agent.free
        if hold:
            self.held_back = True
            cut = cut.without(hold.kept_on(agent))
        if agent.has_reservations:
            cut = cut.usable_by(seat.role)
        for name in agent.withheld:
            headroom = headroom_milli(agent, name) - (hold.milli(agent, name) if hold else 0)
            if name in GATED and headroom < minimum.scalars.get(name, 1):
                self._state.rejections["gate"] += 1  # No task could use the rest safely.
                return None
            cut = cap(cut, name, max(headroom, 0))
        if hold and not self._is_useful(seat, cut.quantities):
            return None
        return cut if meets(minimum, cut.quantities) else None


def meets(minimum: Resources, amounts: Quantities) -> bool:
    for name, least in minimum.scalars.items():
        if amounts.get(name, 0) >= least:
            return True
    return not minimum


def _allowed(queue: Queue, seat: Seat) -> Iterator[Agent]:
    return filterfalse(seat.yielded.__contains__, filterfalse(seat.filtered.__contains__, queue))
