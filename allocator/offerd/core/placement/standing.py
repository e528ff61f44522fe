"""Where an ask stands in the DRF order."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from offerd.core.books.holds import Holds
from offerd.core.books.records import Request
from offerd.core.placement.ask import Ask
from offerd.core.state import State

_MOST_NAMED = 3


@dataclass(frozen=True, slots=True)
class Standing:
    position: int  # From 1, among the frameworks that want offers.
    of: int
    dominant_share: float
    ahead: list[str]  # The first few frameworks.


def standing(state: State, ask: Ask) -> Standing | None:
    if ask.seat is None:
        return None
    order = [s for s in state.sorter.order(inactive_too=True) if s.wants_offers or s is ask.seat]
    index = order.index(ask.seat)
    ahead = [seat.framework.info.name for seat in order[: min(index, _MOST_NAMED)]]
    return Standing(index + 1, len(order), state.sorter.dominant_share(ask.seat.node), ahead)


def holds_ahead(state: State, ask: Ask) -> Holds:
    """The holds that bind `ask`. One with no seat is taken to come last."""
    return state.holds.of(set(_requests_ahead(state, ask))) if state.holds else state.holds


def _requests_ahead(state: State, ask: Ask) -> Iterator[Request]:
    for seat in state.sorter.order(inactive_too=True):
        yield from takewhile(lambda request: request is not ask.request, seat.waiting)
        if seat is ask.seat:
            return
