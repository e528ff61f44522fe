"""Classic offers: all that is free, safe and promised to nobody else on one agent."""

from collections import OrderedDict
from collections.abc import Hashable
from itertools import filterfalse
from operator import attrgetter

from offerd.core.books.holds import AgentHold, Holds, unheld
from offerd.core.books.parties import Agent, Offer, Seat
from offerd.core.constraints import OfferConstraints
from offerd.core.gate.gate import headroom_milli
from offerd.core.gate.load import GATED
from offerd.core.handlers import offers
from offerd.core.names import lineage
from offerd.core.placement.scores import buckets
from offerd.core.policy.quota import UNBOUNDED, Allowance
from offerd.core.resources import Quantities, Resources, cap, split_key
from offerd.core.state import State

Queue = OrderedDict[Agent, None]

_ANY_AMOUNT = 2**62


class ClassicOffers:
    """Hands out the open agents during one pass."""

    def __init__(self, state: State, open_agents: list[Agent]) -> None:
        self.made: list[Offer] = []
        self.curtailed = False  # By quota or a hold, which can end with no change on the agent.
        self._state = state
        self._has_quota = state.quota.roles.has_quota
        self._open = sorted(open_agents, key=attrgetter("slot"))  # As they lie in memory.
        self._owners = frozenset(split_key(key)[1] for key in state.agents.reserved)
        least, total = state.settings.minimum_offer.scalars, state.agents.total
        self._least_useful = [(name, least.get(name, 1)) for name in GATED if name in total]
        # Seats that would get the same cut of an agent share a queue, and learn together that an
        # agent has nothing for them.
        self._queues: dict[Hashable, Queue] = {}
        self._seats: dict[Seat, tuple[Queue, Resources]] = {}

    def serve(self, seat: Seat, holds: Holds, only_if_owed: bool) -> bool:
        """Offer `seat` one agent, if there is any that it may have."""
        state = self._state
        if only_if_owed and not state.quota.is_owed(seat.role, GATED):
            return False
        allowance = self._allowance(seat, holds) if self._has_quota else UNBOUNDED
        if allowance is not UNBOUNDED and not self._may_be_useful(seat, allowance):
            self.curtailed = True
            return False
        queue, minimum = self._seats.get(seat) or self._join(seat)
        spent, cut = [], None
        for agent in filterfalse(seat.filtered.__contains__, queue):
            if agent in seat.yielded:
                continue
            cut = whole = self._cut(agent, seat, minimum, holds.on(agent))
            if allowance is not UNBOUNDED and whole and (cut := allowance.trim(whole)) is not whole:
                self.curtailed = True  # The rest stays in the queue for others.
                cut = cut if cut and self._is_useful(seat, cut.quantities) else None
            else:
                spent.append(agent)
            if cut is not None:
                self.made.append(offers.make(state, seat, agent, cut, None))
                break
        for agent in spent:
            del queue[agent]
        return cut is not None

    def _join(self, seat: Seat) -> tuple[Queue, Resources]:
        minimum = seat.framework.info.minimum_offer
        if minimum is None:
            minimum = self._state.settings.minimum_offer
        owners = self._owners.intersection(lineage(seat.role))
        key = minimum, owners, seat.offer_constraints
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = OrderedDict.fromkeys(self._in_order(seat.offer_constraints))
        self._seats[seat] = queue, minimum
        return self._seats[seat]

    def _in_order(self, wanted: OfferConstraints) -> list[Agent]:
        # In a fixed order, each seat would meet all the agents that it declined before first.
        start = self._state.random.randrange(len(self._open) or 1)
        rotated = self._open[start:] + self._open[:start]
        if wanted == OfferConstraints():
            return rotated
        attributes = self._state.agents.attributes
        allowed = attributes.meeting_any(wanted.any_of).tolist()
        prefer, avoid = (
            list(map(attributes.meeting, each)) for each in (wanted.prefer, wanted.avoid)
        )
        ranks = buckets(len(allowed), prefer, avoid).tolist()
        agents = [agent for agent in rotated if allowed[agent.slot]]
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
        return self._is_useful(seat, most, unnamed=_ANY_AMOUNT)

    def _is_useful(self, seat: Seat, amounts: Quantities, unnamed: int = 0) -> bool:
        """What was cut down must keep both CPU and memory, unless the framework says otherwise."""
        if (own := seat.framework.info.minimum_offer) is not None:
            return meets(own, amounts, unnamed)
        for name, least in self._least_useful:  # noqa: SIM110  # `all` is slower.
            if amounts.get(name, unnamed) < least:
                return False
        return True

    def _cut(
        self, agent: Agent, seat: Seat, minimum: Resources, hold: AgentHold | None
    ) -> Resources | None:
        cut = unheld(agent, seat.role, hold)
        if hold:
            self.curtailed = True
        for name in agent.withheld:
            headroom = headroom_milli(agent, name, hold)
            if name in GATED and headroom < minimum.scalars.get(name, 1):
                self._state.rejections["gate"] += 1  # No task could use the rest safely.
                return None
            cut = cap(cut, name, headroom)
        if hold and not self._is_useful(seat, cut.quantities):
            return None
        return cut if cut.counts and meets(minimum, cut.quantities) else None


def meets(minimum: Resources, amounts: Quantities, unnamed: int = 0) -> bool:
    for name, least in minimum.scalars.items():
        if amounts.get(name, unnamed) >= least:
            return True
    return not minimum
