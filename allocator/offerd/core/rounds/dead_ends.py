"""Tells cheaply that a request cannot start, so that a long queue costs a pass little."""

from collections.abc import Collection

from offerd.core.books.holds import AgentHold
from offerd.core.books.parties import Agent
from offerd.core.books.records import Request
from offerd.core.placement.predicates.base import times
from offerd.core.placement.query import Query
from offerd.core.resources import Resources
from offerd.core.state import Failure, State

FEW_AGENTS = 16  # Checking this many one by one is quicker than a scan.


class DeadEnds:
    """Serves one pass. What fitted nowhere in the last can only fit where an agent has gained."""

    def __init__(self, state: State, gained: Collection[Agent]) -> None:
        self.stuck: dict[Request, Failure] = {}
        self._state = state
        self._gained = gained
        self._has_quota = state.quota.roles.has_quota
        self._room: dict[Resources, int] = {}  # In tasks of each shape, by free amounts alone.

    def rules_out(self, request: Request, holds: tuple[AgentHold, ...]) -> bool:
        """Whether free amounts alone show that `request` cannot start behind `holds`."""
        failure = self._state.stuck.get(request)
        is_as_before = failure and failure.holds == holds and not self._has_quota
        if failure and is_as_before and not self._gained_room_for(request.shape):
            self.stuck[request] = failure
            return True
        return request.rules.gang > 1 and request.rules.gang > self._room_for(request.shape)

    def is_still_stuck(self, request: Request, query: Query) -> bool:
        failure = self._state.stuck.get(request)
        if not failure or len(self._gained) > FEW_AGENTS or failure.key != query.key:
            return False
        return not any(map(query.cut, self._gained))

    def note_failure(self, request: Request, query: Query) -> None:
        if query.is_local:
            self.stuck[request] = Failure(query.key, query.holds.agents)

    def note_offer(self) -> None:
        self._room.clear()

    def _gained_room_for(self, shape: Resources) -> bool:
        if len(self._gained) > FEW_AGENTS:
            return True
        for agent in self._gained:
            free = agent.free.counts
            for name, milli in shape.counts.items():
                if free.get(name, 0) < milli:
                    break
            else:
                return True
        return False

    def _room_for(self, shape: Resources) -> int:
        if (room := self._room.get(shape)) is None:
            table = self._state.agents
            needs = table.split_pooled(shape)[0].counts
            room = self._room[shape] = times(table.free, needs).sum().item()
        return room
