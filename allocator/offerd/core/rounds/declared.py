"""Offers cut to a request: one task or one gang a turn, merged into one offer for each agent."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from offerd.core.books.holds import NO_HOLDS
from offerd.core.books.parties import Agent, Offer, Seat
from offerd.core.books.records import Request
from offerd.core.handlers import offers
from offerd.core.placement.ask import Ask
from offerd.core.placement.candidates import Pick
from offerd.core.placement.placer import Placer, Search, try_gang
from offerd.core.placement.predicates import eligible
from offerd.core.placement.query import Query
from offerd.core.rounds.dead_ends import DeadEnds
from offerd.core.rounds.holdable import Holdable
from offerd.core.rounds.holding import hold_for
from offerd.core.state import State


class DeclaredOffers:
    """Places waiting requests during one pass."""

    def __init__(self, state: State, gained: Collection[Agent]) -> None:
        self.made: list[Offer] = []
        self.served: defaultdict[Request, dict[Agent, Offer]] = defaultdict(dict)
        self.placer = Placer(state, NO_HOLDS, state.rejections)
        self.dead_ends = DeadEnds(state, gained)
        self.next_overdue_ms: int | None = None
        self._state = state
        self._gained = gained
        self._has_quota = state.quota.roles.has_quota
        self._holdable = Holdable(state.agents)
        self._impossible: set[Hashable] = set()
        self._holding: set[Request] = set()
        self._grants: dict[tuple[Seat, bool], Iterator[bool]] = {}

    def serve(self, seat: Seat, only_if_owed: bool) -> bool:
        """Place one start of the oldest request that fits. One that does not blocks no other."""
        grants = self._grants.get((seat, only_if_owed))
        if grants is None:
            grants = self._grants[seat, only_if_owed] = self._grant_each(seat, only_if_owed)
        return next(grants, False)

    def _grant_each(self, seat: Seat, only_if_owed: bool) -> Iterator[bool]:
        state, placer = self._state, self.placer
        for request in seat.waiting:
            ask = None
            while request.unplaced > 0:
                holds = placer.holds
                if request in self._holding:
                    break  # It has failed in this pass, and its own hold must not count against it.
                if only_if_owed and not state.quota.is_owed(seat.role, request.shape.counts):
                    break
                is_ruled_out = self.dead_ends.rules_out(request, holds.agents)
                if is_ruled_out and not self._is_due_a_hold(request):
                    break
                query, search = placer.query(ask := ask or Ask.of(seat, request))
                if is_ruled_out or not (picks := self._pick(query, request, search)):
                    if self._is_due_a_hold(request):
                        self._hold(request, query, search)
                    break
                self._offer(seat, request, picks)
                yield True
                if not (request.rules.gang or state.unneeded.landings):
                    yield from self._grant_more(seat, request, query, search)

    def _grant_more(
        self, seat: Seat, request: Request, query: Query, search: Search
    ) -> Iterator[bool]:
        """While the query that just placed a task stays good, nothing else needs checking."""
        placer = self.placer
        while request.unplaced > 0 and placer.is_current(query):
            if not (picked := placer.pick(query, search)):
                return
            self._offer(seat, request, (picked,))
            yield True

    def _pick(self, query: Query, request: Request, search: Search) -> Sequence[Pick]:
        tasks = query.ask.at_once
        if query.is_barred:
            return ()
        if tasks == 1 and (planned := self._as_planned(query, request)):
            return (planned,)
        if tasks not in search.failed and not self.dead_ends.is_still_stuck(request, query):
            if tasks == 1:
                if picked := self.placer.pick(query, search):
                    return (picked,)
            elif len(picks := try_gang(self._state, query, search)) == tasks:
                return picks
        if tasks == 1 or not query.allowance.unreserved:  # Else it may be this role's failure only.
            search.failed.add(tasks)
            self.dead_ends.note_failure(request, query)
        return ()

    def _as_planned(self, query: Query, request: Request) -> Pick | None:
        """Where scale-down counted on a task of this request going, if that still holds."""
        state, key = self._state, (request.framework_id, request.name)
        if key not in state.unneeded.landings:
            return None
        job, allowed = state.jobs.get(request.name), eligible(query)
        agent = state.unneeded.take_landing(
            key, bool(job and job.service), lambda a: bool(allowed[a.slot] and query.cut(a))
        )
        if agent is None or (cut := query.cut(agent)) is None:
            return None
        if query.tally:
            query.tally.add(agent)
        return Pick(agent, cut)

    def _offer(self, seat: Seat, request: Request, picks: Sequence[Pick]) -> None:
        state = self._state
        merged = self.served[request]
        if request.rules.gang:
            merged.clear()  # Each gang has offers of its own.
        for agent, cut in picks:
            if offer := merged.get(agent):
                offers.extend(state, offer, cut)
            else:
                merged[agent] = offer = offers.make(state, seat, agent, cut, request)
                self.made.append(offer)
        if request.rules.gang:
            offers.bind_into_gang(list(merged.values()))
        request.waiting_since_ms = state.now_ms
        self.dead_ends.note_offer()

    def _is_due_a_hold(self, request: Request) -> bool:
        """If it is too early for one, this notes when to look again."""
        state = self._state
        if self._holdable.rows(request, self.placer.holds) is None and not self._has_quota:
            return False  # There is nothing more to hold.
        overdue_ms = request.waiting_since_ms + state.settings.patience_ms
        if overdue_ms > state.now_ms:
            self.next_overdue_ms = min(overdue_ms, self.next_overdue_ms or overdue_ms)
        return overdue_ms <= state.now_ms

    def _hold(self, request: Request, query: Query, search: Search) -> None:
        kind, ahead = (search, query.role, query.ask.at_once), self.placer.holds
        if kind in self._impossible or ahead.on_limit(query.role, request.shape.counts):
            return
        rows = self._holdable.rows(request, ahead)
        holds = hold_for(self._state, query.ask, ahead, rows, self._gained)
        if holds is None:
            self._impossible.add(kind)
        elif holds is not ahead:
            self.placer.holds = holds
            self._holding.add(request)
