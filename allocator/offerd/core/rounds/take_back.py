"""A request that fits nowhere takes back classic offers that have been held for a while."""

from collections.abc import Collection, Container, Hashable
from dataclasses import replace

from offerd.core.books.parties import Agent, Offer
from offerd.core.handlers import offers
from offerd.core.placement.ask import Ask
from offerd.core.placement.predicates import capacity, count_fits
from offerd.core.resources import EMPTY
from offerd.core.state import State


def take_back(state: State, changed: Collection[Agent], long_stuck: Container[Hashable]) -> None:
    """Rescind just enough for the first such request in DRF order.

    What was stuck before this round has tried every agent but the `changed` ones.
    """
    if not state.waiting_seats or len(state.offers) == len(state.young_offers):
        return
    holding = {offer.agent: None for offer in state.offers.values() if _is_ripe(state, offer)}
    lately = [agent for agent in changed if agent in holding]
    tried = set()
    for seat in state.sorter.order() if holding else ():
        for request in seat.waiting:
            ask = Ask(request.shape, request.role, seat)
            if (key := ask.key(state)) not in tried:
                tried.add(key)
                if _make_room(
                    state, ask, request.unplaced, lately if key in long_stuck else holding
                ):
                    return


def _make_room(state: State, ask: Ask, wanted: int, agents: Collection[Agent]) -> bool:
    if not agents:
        return False
    allowed = capacity([fit for fit in count_fits(state, ask) if not fit[0].by_amount])
    room = 0
    for agent in agents:
        if room < wanted and allowed[agent.slot]:
            ripe = [offer for offer in agent.offers.values() if _is_ripe(state, offer)]
            if fitting := _fits_after(ask, agent, ripe, wanted - room):
                room += fitting
                state.cool(agent)  # Or another classic offer could come before the request.
                for offer in ripe:
                    reason = "a declared request needs it"
                    offers.take_back(state, offer, reason, offers.Outcome.RESCINDED)
    return room > 0


def _fits_after(ask: Ask, agent: Agent, returned: list[Offer], most: int) -> int:
    """How many tasks would fit, up to `most`, were the offers returned."""
    trial = replace(agent, free=agent.free + sum((each.resources for each in returned), EMPTY))
    fits = 0
    while fits < most and (cut := ask.cut(trial)):
        trial.free -= cut
        fits += 1
    return fits


def _is_ripe(state: State, offer: Offer) -> bool:
    return offer.request is None and offer.id not in state.young_offers
