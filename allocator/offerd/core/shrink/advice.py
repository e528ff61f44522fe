"""What an analysis found, and for how long each agent has been unneeded."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from offerd.core.books.parties import Agent
from offerd.core.books.records import Task
from offerd.core.tracker import Tracker

RequestKey = tuple[str, str]  # A framework's id, and its request's name.


@dataclass(slots=True)
class Advice:
    """The agents in `moves` can all go together, and so can any part of them."""

    made_ms: int = 0
    moves: dict[Agent, dict[Task, Agent]] = field(default_factory=dict)
    staying: dict[Agent, tuple[str, str]] = field(default_factory=dict)  # A cause, and a message.


class Unneeded:
    def __init__(self, relies_on: Tracker[Agent, Agent]) -> None:
        self.advice = Advice()
        self.since_ms: dict[Agent, int] = {}
        self.relies_on = relies_on  # Who would use whom.
        # Where the moves of draining agents were to go. The round tries those agents first, as
        # another order of placing the same tasks might not fit.
        self.landings: dict[RequestKey, list[tuple[Agent, Agent]]] = {}

    def adopt(self, advice: Advice, present: Mapping[str, Agent], now_ms: int) -> None:
        """The cluster ran on during the analysis, which may have outdated some of it."""
        for agent, moves in list(advice.moves.items()):
            is_gone = (present.get(a.info.id) is not a or a.drain for a in (agent, *moves.values()))
            if any(is_gone) or any(task not in moves for task in agent.firm_tasks):
                del advice.moves[agent]
                advice.staying[agent] = "changed", "things changed during the analysis"
        self.advice = advice
        self.since_ms = {agent: self.since_ms.get(agent, now_ms) for agent in advice.moves}
        self.relies_on.sweep(now_ms)
        for agent, moves in advice.moves.items():
            for destination in dict.fromkeys(moves.values()):
                self.relies_on.record(agent, destination, {}, now_ms)

    def note_leaving(self, agent: Agent, now_ms: int) -> None:
        """All who counted on it, or on the room that its tasks will take, start afresh."""
        for task, destination in self.advice.moves.pop(agent, {}).items():
            if task.request and task.ended_ms is None:
                key = task.framework_id, task.request
                self.landings.setdefault(key, []).append((agent, destination))
        self.advice.staying.pop(agent, None)
        self.since_ms.pop(agent, None)
        contested = [agent, *self.relies_on.used_by(agent, now_ms)]
        if self.relies_on.has_dropped([agent], contested, now_ms):
            self.since_ms.clear()
        for each in contested:
            for user in self.relies_on.users_of(each, now_ms):
                self.since_ms.pop(user, None)

    def forget_landings(self, agent: Agent) -> None:
        kept = ((key, [m for m in moves if agent not in m]) for key, moves in self.landings.items())
        self.landings = {key: moves for key, moves in kept if moves}

    def next_landing(self, key: RequestKey) -> Agent | None:
        if not (moves := self.landings.get(key)):
            return None
        if len(moves) == 1:
            del self.landings[key]
        return moves.pop()[1]
