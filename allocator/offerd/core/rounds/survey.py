"""Works out when each agent will have room for a request's tasks."""

from collections.abc import Iterable, Iterator, Mapping

from offerd.core.books.openings import UNKNOWN_MS, Openings, Place
from offerd.core.books.parties import Agent
from offerd.core.placement.query import Query
from offerd.core.resources import Quantities, Resources


def survey(
    query: Query, agents: Iterable[Agent], before: Mapping[Agent, Openings]
) -> dict[Agent, Openings]:
    """An agent keeps the openings that it had `before` until something changes there."""
    openings = {}
    sought, kind = query.ask.at_once, (query.shape, query.role)
    for agent in agents:
        key = agent.changed_at, len(agent.offers), kind, *agent.withheld.items()
        known = before.get(agent)
        if not known or known.key != key or len(known.new) == known.sought < sought:
            pairs = list(_openings(query, agent))
            as_held, as_new = zip(*pairs, strict=True) if pairs else ((), ())
            known = Openings(key, sought, as_held, as_new)
        openings[agent] = known
    return openings


def places_in(
    openings: Mapping[Agent, Openings], held: Mapping[Agent, int], sought: int
) -> list[Place]:
    places: list[Place] = []
    for agent, known in openings.items():
        if kept := held.get(agent, 0):
            places += known.held[:kept]
        places += known.new[kept:sought]
    return sorted(places)


def _openings(query: Query, agent: Agent) -> Iterator[tuple[Place, Place]]:
    """Play the agent's tasks out by their time limits, and yield each place as it opens."""
    needs = query.shape.counts
    if query.shape.discrete and not agent.info.resources.contains(
        Resources({}, query.shape.discrete)
    ):
        return
    room = dict.fromkeys(needs, 0)
    for resources in (agent.free, *(offer.resources for offer in agent.firm_offers)):
        _add_usable(room, resources, query, agent)
    for name in needs.keys() & agent.withheld.keys():
        room[name] -= agent.withheld[name]
    now = dict(room)
    endings = sorted(agent.firm_tasks, key=lambda task: -(task.deadline_ms or UNKNOWN_MS))
    ready_ms, oldest_ms = 0, UNKNOWN_MS
    for count in range(1, 2 if query.shape.discrete else query.ask.at_once + 1):
        shortfall = 0.0
        for name, need in needs.items():
            shortfall = max(shortfall, count - now[name] / need)
            while room[name] < count * need:
                if not endings:
                    return
                task = endings.pop()
                ready_ms = max(ready_ms, task.deadline_ms or UNKNOWN_MS)
                oldest_ms = min(oldest_ms, task.launched_ms)
                _add_usable(room, task.resources, query, agent)
        rest = shortfall, agent.slot, oldest_ms
        yield Place(ready_ms, False, *rest), Place(ready_ms, True, *rest)


def _add_usable(room: dict[str, int], resources: Resources, query: Query, agent: Agent) -> None:
    usable = resources.usable_by(query.role) if agent.has_reservations else resources
    amounts: Quantities = usable.counts
    for name in room:
        room[name] += amounts.get(name, 0)
