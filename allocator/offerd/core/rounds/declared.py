"""Offers cut to a request: one task or one gang a turn, merged into one offer for each agent."""

from collections.abc import Collection, Hashable, Iterator, Sequence

from offerd.core.books.holds import NO_HOLDS
from offerd.core.books.parties import Agent, Offer, Seat
from offerd.core.books.records import Request
from offerd.core.handlers import offers
from offerd.core.placement.ask import Ask
from offerd.core.placement.candidates import Pick
from offerd.core.placement.placer import Placer, Search, try_gang
from offerd.core.placement.query import Query
from offerd.core.rounds.holding import hold_for
from offerd.core.state import State

_FEW_AGENTS = 16  # Checking this many one by one is quicker than a scan.


class DeclaredOffers:
    """Places waiting requests during one pass."""

    def __init__(self, state: State, gained: Collection[Agent]) -> None:
        self.made: list[Offer] = []
        self.placer = Placer(state, NO_HOLDS, state.rejections)
        self.stuck: set[Hashable] = set()  # What fits nowhere until some agent gains.
        self.next_overdue_ms: int | None = None
        self._state = state
        self._gained = gained
        self._impossible: set[Hashable] = set()
        self._all_is_held = False  # No later request can add to the holds.
        self._free_milli: dict[str, int] = {}  # On all agents, since the last offer.
        self._merged: dict[tuple[Request, Agent], Offer] = {}
        self._grants: dict[tuple[Seat, bool], Iterator[bool]] = {}

    def serve(self, seat: Seat, only_if_owed: bool) -> bool:
        """Place one start of the oldest request that fits. One that does not blocks no other."""
        grants = self._grants.get((seat, only_if_owed))
        if grants is None:
            grants = self._grants[seat, only_if_owed] = self._grant_each(seat, only_if_owed)
        return next(grants, False)

    def _grant_each(self, seat: Seat, only_if_owed: bool) -> Iterator[bool]:
        state = self._state
        for request in seat.waiting:
            if self._all_is_held and self._outgrows_cluster(request):
                continue
            ask = Ask.of(seat, request)
            while request.unplaced > 0 and not self._is_holding(request):
                if only_if_owed and not state.quota.is_owed(seat.role, request.shape.counts):
                    break
                query, search = self.placer.query(ask)
                if not (picks := self._pick(query, request, search)):
                    self._keep_waiting(query, request, search)
                    break
                self._offer(seat, request, picks)
                yield True

    def _is_holding(self, request: Request) -> bool:
        """It has failed in this pass already, and its own hold must not be held against it."""
        hold = self.placer.holds.agents
        return hold is not None and hold.request is request

    def _outgrows_cluster(self, request: Request) -> bool:
        """Spares a long queue of gangs a query and a scan each."""
        if (tasks := request.rules.gang) > 1:
            table, free_milli = self._state.agents, self._free_milli
            for name, milli in request.shape.counts.items():
                if name not in free_milli:
                    free_milli[name] = table.free.of(name).sum().item()
                if milli * tasks > free_milli[name] and name not in table.pools.resources:
                    return True
        return False

    def _pick(self, query: Query, request: Request, search: Search) -> Sequence[Pick]:
        tasks = query.ask.at_once
        if tasks in search.failed or self._outgrows_cluster(request) or query.is_barred:
            return ()
        if search.candidates or self._may_fit(query, search):
            if tasks == 1:
                if picked := self.placer.pick(query, search):
                    return (picked,)
            elif len(picks := try_gang(self._state, query, search)) == tasks:
                return picks
        if tasks == 1 or not query.allowance.unreserved:  # Else it may be this role's failure only.
            search.failed.add(tasks)
            if query.is_local:
                self.stuck.add((search.key, tasks))
        return ()

    def _may_fit(self, query: Query, search: Search) -> bool:
        """What fitted nowhere last time can only fit where something has changed."""
        was_stuck = (search.key, query.ask.at_once) in self._state.stuck
        return not was_stuck or len(self._gained) > _FEW_AGENTS or any(map(query.cut, self._gained))

    def _offer(self, seat: Seat, request: Request, picks: Sequence[Pick]) -> None:
        state = self._state
        merged = {} if request.rules.gang else self._merged
        for agent, cut in picks:
            if offer := merged.get((request, agent)):
                offers.extend(state, offer, cut)
            else:
                merged[request, agent] = offer = offers.make(state, seat, agent, cut, request)
                self.made.append(offer)
        if request.rules.gang:
            offers.bind_into_gang(list(merged.values()))
        request.waiting_since_ms = state.now_ms
        self._free_milli.clear()

    def _keep_waiting(self, query: Query, request: Request, search: Search) -> None:
        if self._all_is_held:
            return
        state, ask = self._state, query.ask
        kind = search, ask.role, ask.at_once
        overdue_ms = request.waiting_since_ms + state.settings.patience_ms
        if overdue_ms > state.now_ms:
            self.next_overdue_ms = min(overdue_ms, self.next_overdue_ms or overdue_ms)
        elif not query.limit_hold and kind not in self._impossible:
            holds = hold_for(state, ask, self.placer.holds)
            if holds is None:
                self._impossible.add(kind)
            else:
                self.placer.holds = holds
                self._all_is_held = bool(holds.agents) and not state.quota.roles.has_quota
