"""Picks agents for one ask, task after task, without a scan for each."""

from heapq import heapify, heappop, heappush

import numpy as np
from numpy.typing import NDArray

from offerd.core.books.parties import Agent
from offerd.core.placement.ask import Ask
from offerd.core.placement.predicates import capacity, count_fits, rejections
from offerd.core.placement.scores import Ranking
from offerd.core.resources import Resources
from offerd.core.state import State

_FIRST_SHORTLIST = 64
# Other asks take from the same agents, which outdates their ranks here. Bringing all of those up
# to date would cost each pick a step for each other ask, so a pick takes the best of a few.
_RECHECKS = 3

_Entry = tuple[float, int, int]  # Minus the rank, the row, and the table's change count back then.


class Candidates:
    """Valid while agents only lose resources, which holds for one pass of a round."""

    def __init__(self, state: State, ask: Ask) -> None:
        self._state, self._ask = state, ask
        self._ranking = Ranking(state, ask)
        self._shortlist = _FIRST_SHORTLIST
        self._scan()

    def pick(self, familiar: NDArray[np.intp]) -> tuple[Agent, Resources] | None:
        """The best agent and one task's cut of it. Ties go to the `familiar` rows, in order."""
        # N picks can touch only the best N agents, so a shortlist is exact for that many.
        while not (self._picks_left and (best := self._best())):
            if self._complete:
                return None
            self._shortlist *= 4
            self._scan()
        self._picks_left -= 1
        rank, agent, cut = best
        if familiar.size:
            for slot in familiar[self._ranks[familiar] == rank].tolist():
                rival = self._state.agents.at(slot)
                if rival.changed_at <= self._scanned_at and (tied := self._ask.cut(rival)):
                    return rival, tied
        return agent, cut

    def _scan(self) -> None:
        state = self._state
        fits = count_fits(state, self._ask)
        rows = np.flatnonzero(capacity(fits))
        self._complete = rows.size <= self._shortlist
        self._picks_left = -1 if self._complete else self._shortlist
        self._scanned_at = state.agents.changes
        self._ranks = np.full(len(state.agents.rows), -np.inf)
        self._heap: list[_Entry] = []
        for predicate, rejected in rejections(state, fits):
            state.rejections[predicate.name] += rejected.size
        if not rows.size:
            return
        self._ranks[rows] = ranks = self._ranking.rank(rows)
        if not self._complete:
            rows = rows[np.argpartition(-ranks, self._shortlist)[: self._shortlist]]
        entries = zip((-self._ranks[rows]).tolist(), rows.tolist(), strict=True)
        self._heap = [(rank, slot, self._scanned_at) for rank, slot in entries]
        heapify(self._heap)

    def _best(self) -> tuple[float, Agent, Resources] | None:
        heap, table = self._heap, self._state.agents
        checked: list[tuple[_Entry, Agent, Resources]] = []
        while heap and len(checked) < _RECHECKS and not (checked and checked[0][0] < heap[0]):
            _, slot, ranked_at = entry = heappop(heap)
            agent = table.at(slot)
            if cut := self._ask.cut(agent):
                if agent.changed_at > ranked_at:
                    entry = (-float(self._ranking.rank(slot)), slot, table.changes)
                checked.append((entry, agent, cut))
                checked.sort()
        for entry, _, _ in checked:
            heappush(heap, entry)
        if not checked:
            return None
        entry, agent, cut = checked[0]
        return -entry[0], agent, cut
