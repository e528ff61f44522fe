"""Classic offers: all that is free and safe on one agent."""

from collections import OrderedDict
from collections.abc import Hashable
from itertools import filterfalse

from offerd.core.books.parties import Agent, Offer, Seat
from offerd.core.gate.gate import headroom_milli
from offerd.core.handlers import offers
from offerd.core.names import is_within
from offerd.core.resources import Resources, cap, split_key
from offerd.core.state import State


class ClassicOffers:
    """Hands out the open agents during one pass."""

    def __init__(self, state: State, open_agents: list[Agent]) -> None:
        self.made: list[Offer] = []
        self._state = state
        self._open = open_agents
        self._owners = {split_key(key)[1] for key in state.agents.reserved}
        # Seats that would get the same cut of an agent share a queue, and learn together that an
        # agent has nothing for them.
        self._queues: dict[Hashable, OrderedDict[Agent, None]] = {}
        self._seats: dict[Seat, tuple[OrderedDict[Agent, None], Resources]] = {}

    def serve(self, seat: Seat) -> bool:
        """Offer `seat` one agent, if there is any that it may have."""
        queue, minimum = self._seats.get(seat) or self._join(seat)
        while agent := _first_allowed(queue, seat):
            del queue[agent]
            if cut := self._cut(agent, seat.role, minimum):
                self.made.append(offers.make(self._state, seat, agent, cut, None))
                return True
        return False

    def _join(self, seat: Seat) -> tuple[OrderedDict[Agent, None], Resources]:
        minimum = seat.framework.info.minimum_offer
        if minimum is None:
            minimum = self._state.settings.minimum_offer
        key = minimum, frozenset(owner for owner in self._owners if is_within(seat.role, owner))
        if key not in self._queues:
            # In a fixed order, each seat would meet all the agents that it declined before first.
            self._state.random.shuffle(self._open)
            self._queues[key] = OrderedDict.fromkeys(self._open)
        self._seats[seat] = self._queues[key], minimum
        return self._seats[seat]

    def _cut(self, agent: Agent, role: str, minimum: Resources) -> Resources | None:
        cut = agent.free.usable_by(role) if agent.has_reservations else agent.free
        for name in agent.withheld:
            headroom = headroom_milli(agent, name)
            if headroom < minimum.scalars.get(name, 1):  # No task could use the rest safely.
                self._state.rejections["gate"] += 1
                return None
            cut = cap(cut, name, headroom)
        amounts = cut.quantities
        for name, least in minimum.scalars.items():
            if amounts.get(name, 0) >= least:
                return cut
        return None if minimum else cut


def _first_allowed(queue: OrderedDict[Agent, None], seat: Seat) -> Agent | None:
    unfiltered = filterfalse(seat.filtered.__contains__, queue)
    return next(filterfalse(seat.yielded.__contains__, unfiltered), None)
