"""Offers all that can be offered, looking only at what has changed."""

from collections.abc import Iterable

from offerd.core.books.parties import Agent, Offer, Seat
from offerd.core.books.refusals import count_turn, end_wait
from offerd.core.handlers import offers
from offerd.core.rounds.classic import ClassicOffers
from offerd.core.rounds.declared import DeclaredOffers
from offerd.core.rounds.loans import ClassicLoans, DeclaredLoans
from offerd.core.rounds.rebalance import rebalance
from offerd.core.rounds.take_back import take_back
from offerd.core.sorter import Sorter
from offerd.core.state import State


def is_due(state: State) -> bool:
    return bool(state.gained or state.all_gained or state.demand_changed)


def run_round(state: State) -> list[Offer]:
    """A pass can free more, by ending turns or taking offers back, so a round may take several."""
    if state.all_gained:
        state.gained = dict.fromkeys(state.agents)
    made: list[Offer] = []
    changed: dict[Agent, None] = {}
    long_stuck = state.stuck
    while is_due(state):
        gained, state.gained = state.gained, {}
        state.all_gained = state.demand_changed = False
        changed |= gained
        made += _run_pass(state, gained)
        if not is_due(state):
            take_back(state, changed, long_stuck)
    return made


def _run_pass(state: State, gained: dict[Agent, None]) -> list[Offer]:
    open_agents = []
    for agent in dict.fromkeys(state.held_back) | gained if state.held_back else gained:
        if agent.filters:
            state.filters.refresh(agent)
        if agent.is_ready and not agent.drain and agent not in state.cooling:
            open_agents.append(agent)
    classic, declared = ClassicOffers(state, open_agents), DeclaredOffers(state, gained)
    if open_agents or state.waiting_seats:
        state.quota.look_afresh()
        # Headroom keeps an amount for a guarantee, but only going first gets it in one piece.
        if any(state.quota.claimed.values()):
            _take_turns(state.sorter, classic, declared, only_if_owed=True)
        _take_turns(state.sorter, classic, declared, only_if_owed=False)
    state.stuck, state.holds = declared.dead_ends.stuck, declared.placer.holds
    state.next_overdue_ms = declared.next_overdue_ms
    state.held_back = [agent for agent in open_agents if agent.free] if classic.held_back else []

    made = [*classic.made, *declared.made]
    _requeue(state, declared)
    made += _lend(state, open_agents, gained)
    awaited = dict.fromkeys(agent for agent in open_agents if agent.turns)
    for offer in made:
        agent = offer.agent
        state.offered.record(offer.seat.framework, agent, offer.resources.quantities, state.now_ms)
        if agent.turns:
            if count_turn(agent):
                state.gained[agent] = None
            if not offer.request:
                awaited.pop(agent, None)
    _stop_waiting_for_nobody(state, awaited)
    return made


def _lend(state: State, open_agents: list[Agent], gained: dict[Agent, None]) -> list[Offer]:
    if not state.loan_sorter.active:
        state.stuck_loans = set()
        return []
    state.lender.catch_up()
    classic, declared = ClassicLoans(state, open_agents), DeclaredLoans(state, gained)
    _take_turns(state.loan_sorter, classic, declared, only_if_owed=False)
    _requeue(state, declared)
    state.stuck_loans = declared.stuck
    due_ms = filter(None, (state.next_overdue_ms, declared.next_overdue_ms))
    state.next_overdue_ms = min(due_ms, default=None)
    for ask in declared.overdue:
        if rebalance(state, ask):
            break  # Shares mislead until those have ended.
    return [*classic.made, *declared.made]


def _requeue(state: State, declared: DeclaredOffers) -> None:
    for request in declared.served:
        offers.queue(state, state.frameworks[request.framework_id], request)


def _take_turns(
    sorter: Sorter[Seat], classic: ClassicOffers, declared: DeclaredOffers, only_if_owed: bool
) -> None:
    def serve(seat: Seat) -> bool:
        if seat.framework.info.declares_requests:
            return declared.serve(seat, only_if_owed)
        return classic.serve(seat, declared.placer.holds, only_if_owed)

    sorter.take_turns(serve)


def _stop_waiting_for_nobody(state: State, unwanted: Iterable[Agent]) -> None:
    """No rival wants what is left on these agents, so those who yielded may have it."""
    for agent in unwanted:
        for seat in [seat for seat in agent.turns if agent.free or seat.borrows]:
            end_wait(seat, agent)
            state.gained[agent] = None
