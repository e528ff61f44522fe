"""Picks agents for any number of asks, during one pass or one trial."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from offerd.core.books.holds import Holds
from offerd.core.books.parties import Agent, Seat
from offerd.core.gate.pressure import charge_profile
from offerd.core.placement.ask import Ask
from offerd.core.placement.candidates import Candidates, Pick, SpreadCandidates
from offerd.core.placement.query import Query
from offerd.core.placement.scores import RowIndexes
from offerd.core.state import State


@dataclass(eq=False, slots=True)
class Search:
    """What one pass has learned for all the queries of one key."""

    key: Hashable
    candidates: Candidates | None = None  # None until the first scan.
    at_most: float = math.inf  # Tasks that fit, by the last scan for a gang.
    failed: set[int] = field(default_factory=set)  # The sizes of the starts that do not fit.


class Placer:
    def __init__(self, state: State, holds: Holds, rejections: Counter[str] | None = None) -> None:
        self.holds = holds
        self._state = state
        self._rejections = rejections
        self._has_quota = state.quota.roles.has_quota
        self._queries: dict[Ask, tuple[Query, Search]] = {}
        self._searches: dict[Hashable, Search] = {}
        self._familiar: dict[Seat | None, RowIndexes] = {None: np.zeros(0, np.intp)}

    def query(self, ask: Ask) -> tuple[Query, Search]:
        """The ask as things stand."""
        known = self._queries.get(ask)
        if not known or not self.is_current(known[0]):
            query = Query(self._state, ask, self.holds, known[0].tally if known else None)
            key = query.key
            known = self._queries[ask] = query, self._searches.setdefault(key, Search(key))
        return known

    def is_current(self, query: Query) -> bool:
        return query.holds is self.holds and not (self._has_quota or query.pooled)

    def candidates(self, query: Query, search: Search) -> Candidates:
        if search.candidates is None:
            kind = SpreadCandidates if query.rules.spread else Candidates
            search.candidates = kind(query, self._rejections)
        return search.candidates

    def pick(self, query: Query, search: Search) -> Pick | None:
        """Choose for one task, which the caller must book before it picks again."""
        candidates = search.candidates or self.candidates(query, search)
        picked = candidates.pick(query, self._familiar_rows(query.seat))
        if picked and query.tally:
            query.tally.add(picked.agent)
        return picked

    def _familiar_rows(self, seat: Seat | None) -> RowIndexes:
        """Where the framework launched lately, and may have left warm caches."""
        if seat and seat not in self._familiar:
            agents: list[Agent] = self._state.used.used_by(seat.framework, self._state.now_ms)
            rows = [agent.slot for agent in agents if agent.connected]
            self._familiar[seat] = np.array(rows, np.intp) if rows else self._familiar[None]
        return self._familiar[seat]


def try_placing(state: State, ask: Ask, holds: Holds, most: int) -> list[Pick]:
    """Where up to `most` tasks would go, one after the other. The books are left as they were."""
    return _try(state, Placer(state, holds), _singly(ask), most)


def try_gang(state: State, query: Query, search: Search) -> list[Pick]:
    """As `try_placing`. Its scan spares a trial to this gang and later ones, if they cannot fit."""
    size = query.ask.at_once
    if search.at_most < size:
        return []
    placer, singly = Placer(state, query.holds, state.rejections), _singly(query.ask)
    search.at_most = placer.candidates(*placer.query(singly)).at_most
    return _try(state, placer, singly, size) if search.at_most >= size else []


def _singly(ask: Ask) -> Ask:
    return Ask(ask.shape, ask.role, ask.seat, ask.rules.one_by_one, ask.request)


def _try(state: State, placer: Placer, singly: Ask, most: int) -> list[Pick]:
    picks: list[Pick] = []
    while len(picks) < most:
        query, search = placer.query(singly)
        if query.is_barred or not (picked := placer.pick(query, search)):
            break
        state.set_aside(picked.agent, singly.role, picked.cut, query.borrows)
        if profile := singly.rules.profile:
            charge_profile(state.agents, picked.agent, profile, picked.cut, +1)
        picks.append(picked)
    for agent, cut in picks:
        state.give_back(agent, singly.role, cut, singly.borrows)
        if profile := singly.rules.profile:
            charge_profile(state.agents, agent, profile, cut, -1)
    return picks
