"""Offers cut to a request: one task a turn, merged into one offer for each agent."""

from collections.abc import Collection, Hashable, Iterator

import numpy as np
from numpy.typing import NDArray

from offerd.core.books.parties import Agent, Offer, Seat
from offerd.core.books.records import Request
from offerd.core.handlers import offers
from offerd.core.placement.ask import Ask
from offerd.core.placement.candidates import Candidates
from offerd.core.state import State

_FEW_AGENTS = 16  # Checking this many one by one is quicker than a scan.


class DeclaredOffers:
    """Places waiting requests during one pass."""

    def __init__(self, state: State, gained: Collection[Agent]) -> None:
        self.made: dict[tuple[Request, Agent], Offer] = {}
        self.stuck: set[Hashable] = set()
        self._state = state
        self._gained = gained
        self._candidates: dict[Hashable, Candidates] = {}
        self._grants: dict[Seat, Iterator[bool]] = {}

    def serve(self, seat: Seat) -> bool:
        """Place one task of the oldest request that fits. One that does not blocks no other."""
        if seat not in self._grants:
            self._grants[seat] = self._grant_each(seat)
        return next(self._grants[seat], False)

    def _grant_each(self, seat: Seat) -> Iterator[bool]:
        state, familiar = self._state, None
        for request in seat.waiting:
            ask = Ask(request.shape, request.role, seat)
            key = ask.key(state)
            candidates = self._candidates_for(ask, key)
            while candidates and request.unplaced:
                if familiar is None:
                    familiar = self._familiar(seat)
                if not (picked := candidates.pick(familiar)):
                    break
                agent, cut = picked
                if offer := self.made.get((request, agent)):
                    offers.extend(state, offer, cut)
                else:
                    self.made[request, agent] = offers.make(state, seat, agent, cut, request)
                yield True
            if request.unplaced:
                self.stuck.add(key)

    def _candidates_for(self, ask: Ask, key: Hashable) -> Candidates | None:
        if key in self.stuck:
            return None
        if key not in self._candidates:
            # What fitted nowhere last time can only fit where something has changed.
            was_stuck = key in self._state.stuck and len(self._gained) <= _FEW_AGENTS
            if was_stuck and not any(map(ask.cut, self._gained)):
                return None
            self._candidates[key] = Candidates(self._state, ask)
        return self._candidates[key]

    def _familiar(self, seat: Seat) -> NDArray[np.intp]:
        """Where the framework launched lately, and may have left warm caches."""
        agents = self._state.used.used_by(seat.framework, self._state.now_ms)
        return np.array([agent.slot for agent in agents if agent.connected], np.intp)
