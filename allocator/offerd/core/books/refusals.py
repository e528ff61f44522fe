"""What keeps an agent away from a seat for a while: decline filters, and taking turns."""

from collections.abc import Iterator

from offerd.core.books.parties import Agent, Seat
from offerd.core.deadlines import Deadlines
from offerd.core.resources import Resources


class Filters:
    """A filter holds while no more is free on the agent's books than was declined."""

    def __init__(self) -> None:
        self.deadlines: Deadlines[tuple[Seat, Agent]] = Deadlines()
        self._agents: dict[Seat, dict[Agent, None]] = {}

    def add(self, seat: Seat, agent: Agent, declined: Resources, until_ms: int) -> None:
        self.refresh(agent)
        agent.filters[seat] = declined
        self._agents.setdefault(seat, {})[agent] = None
        self.deadlines.set((seat, agent), until_ms)
        _compare(seat, agent, declined)

    def refresh(self, agent: Agent) -> None:
        """Bring each seat's `filtered` up to date with what is free on this agent."""
        if agent.filters_checked is not agent.free and agent.filters_checked != agent.free:
            for seat, declined in agent.filters.items():
                _compare(seat, agent, declined)
        agent.filters_checked = agent.free

    def expire(self, now_ms: int) -> Iterator[Agent]:
        for seat, agent in self.deadlines.pop_due(now_ms):
            self._remove(seat, agent)
            yield agent

    def clear_seat(self, seat: Seat) -> None:
        for agent in list(self._agents.get(seat, ())):
            self._remove(seat, agent)

    def clear_agent(self, agent: Agent) -> None:
        for seat in list(agent.filters):
            self._remove(seat, agent)

    def _remove(self, seat: Seat, agent: Agent) -> None:
        del agent.filters[seat], self._agents[seat][agent]
        if not self._agents[seat]:
            del self._agents[seat]
        seat.filtered.discard(agent)
        self.deadlines.cancel((seat, agent))


def _compare(seat: Seat, agent: Agent, declined: Resources) -> None:
    if declined is agent.free or declined.contains(agent.free):
        seat.filtered.add(agent)
    else:
        seat.filtered.discard(agent)


def yield_turn(seat: Seat, agent: Agent, rivals: int, despite_revive: bool) -> None:
    """Keep `seat` off `agent` for one offer to each rival, or until no rival wants the agent."""
    agent.turns.pop(seat, None)  # To the back of the queue.
    agent.turns[seat] = agent.offers_made + max(rivals, 1)
    seat.yielded[agent] = despite_revive or seat.yielded.get(agent, False)


def count_turn(agent: Agent) -> bool:
    """Note an offer of `agent`, and return whether that ended a seat's wait."""
    agent.offers_made += 1
    ended = False
    while agent.turns and agent.turns[seat := next(iter(agent.turns))] <= agent.offers_made:
        end_wait(seat, agent)
        ended = True
    return ended


def end_outgrown_waits(agent: Agent) -> None:
    """Declining leftovers must not cost a seat its turn at more than it has ever declined."""
    for seat in list(agent.turns):
        if (declined := seat.most_declined.get(agent)) and not declined.contains(agent.free):
            end_wait(seat, agent)


def end_wait(seat: Seat, agent: Agent) -> None:
    del agent.turns[seat], seat.yielded[agent]


def end_waits(agent: Agent) -> None:
    for seat in list(agent.turns):
        end_wait(seat, agent)
