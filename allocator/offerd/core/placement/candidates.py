"""Picks agents for one query, task after task, without a scan for each."""

from collections import Counter
from heapq import heappop, heappush
from itertools import repeat
from typing import NamedTuple

import numpy as np

from offerd.core.books.parties import Agent
from offerd.core.placement.predicates import capacity, count_fits, rejections
from offerd.core.placement.query import Query
from offerd.core.placement.scores import Ranking, RowIndexes
from offerd.core.resources import Resources

_FIRST_SHORTLIST = 64
# Other asks take from the same agents, which outdates their ranks here. Bringing all of those up
# to date would cost each pick a step for each other ask, so a pick takes the best of a few.
_RECHECKS = 3

_Entry = tuple[float, int, int]  # Minus the rank, the row, and the table's change count back then.


class Pick(NamedTuple):
    agent: Agent
    cut: Resources


class Candidates:
    """Serves the queries of one key, while agents only lose resources, as they do in one pass."""

    def __init__(self, query: Query, rejected: Counter[str] | None) -> None:
        self._table = query.state.agents
        self._rejected = rejected
        self._ranking = Ranking(query)
        self._shortlist = _FIRST_SHORTLIST
        self._scan(query)

    def pick(self, query: Query, familiar: RowIndexes) -> Pick | None:
        """The best agent and one task's cut of it. Ties go to the `familiar` rows, in order."""
        # N picks can touch only the best N agents, so a shortlist is exact for that many.
        while not (self._picks_left and (best := self._best(query))):
            if self._complete:
                return None
            self._shortlist *= 4
            self._scan(query)
        self._picks_left -= 1
        rank, agent, cut = best
        if familiar.size:
            for slot in familiar[self._ranks[familiar] == rank].tolist():
                rival = self._table.at(slot)
                if rival.changed_at <= self._scanned_at and (tied := query.cut(rival)):
                    return Pick(rival, tied)
                self._ranks[slot] = -np.inf  # Or each task of a gang would try it again.
        return Pick(agent, cut)

    def _scan(self, query: Query) -> None:
        fits = count_fits(query)
        counts = capacity(fits)
        rows = np.flatnonzero(counts)
        self.at_most = counts.sum().item()  # Tasks, from now on.
        self._complete = rows.size <= self._shortlist
        self._picks_left = -1 if self._complete else self._shortlist
        self._scanned_at = self._table.changes
        self._ranks = np.full(len(self._table.rows), -np.inf)
        if self._rejected is not None:
            for predicate, rejected in rejections(query, fits):
                self._rejected[predicate.name] += rejected.size
        if rows.size:
            self._ranks[rows] = ranks = self._ranking.ranks(rows)
            if not self._complete:
                rows = np.sort(rows[np.argpartition(-ranks, self._shortlist)[: self._shortlist]])
        best_first = rows[np.argsort(-self._ranks[rows], kind="stable")]
        minus_ranks = -self._ranks[best_first]
        # Most of a shortlist is never looked at, so an entry joins the heap only as it is reached.
        self._unseen = zip(minus_ranks.data, best_first.data, repeat(self._scanned_at))
        self._next: _Entry | None = next(self._unseen, None)
        self._heap: list[_Entry] = []

    def _best(self, query: Query) -> tuple[float, Agent, Resources] | None:
        """Ranks only fall, so one that is current and on top is the best. Full agents drop out."""
        heap, table, rank_of = self._heap, self._table, self._ranking.rank
        while heap or self._next:
            best: _Entry | None = None
            for _ in range(_RECHECKS):
                if (entry := self._pop_better_than(best)) is None:
                    break
                if table.at(slot := entry[1]).changed_at > entry[2]:
                    entry = -rank_of(slot), slot, table.changes
                if best is None:
                    best = entry
                else:
                    best, worse = (entry, best) if entry < best else (best, entry)
                    heappush(heap, worse)
            assert best
            if (cut := query.cut(agent := table.at(best[1]))) is not None:
                heappush(heap, best)
                return -best[0], agent, cut
        return None

    def _pop_better_than(self, best: _Entry | None) -> _Entry | None:
        """The top of the heap or the next of the shortlist, whichever is better."""
        heap, unseen = self._heap, self._next
        if heap and (unseen is None or heap[0] < unseen):
            return heappop(heap) if best is None or heap[0] < best else None
        if unseen is None or (best is not None and best < unseen):
            return None
        self._next = next(self._unseen, None)
        return unseen


class SpreadCandidates(Candidates):
    """Each pick lowers the priority of a whole group of agents, which a heap cannot follow."""

    def pick(self, query: Query, familiar: RowIndexes) -> Pick | None:
        priorities = self._ranking.priorities()
        while self._ranks[slot := int(np.argmax(self._ranks + priorities))] > -np.inf:
            agent = self._table.at(slot)
            cut = query.cut(agent)
            rank = self._ranking.rank(slot) if cut else -np.inf
            outdated, self._ranks[slot] = rank < self._ranks[slot], rank
            if cut and not outdated:
                return Pick(agent, cut)
        return None
