"""Says how many tasks fit, and what stops the rest. It is built only when someone asks."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from offerd.core.books.parties import Agent
from offerd.core.placement.ask import Ask
from offerd.core.placement.predicates import Predicate, capacity, count_fits, rejections
from offerd.core.placement.scores import Ranking
from offerd.core.state import State

# However large the cluster, the answer fits on one screen.
_PLACEMENTS = 5
_MESSAGES = 3
_EXAMPLES = 3


@dataclass(frozen=True, slots=True)
class Placement:
    agent: str
    fits: int
    score: float


@dataclass(frozen=True, slots=True)
class Detail:
    message: str
    agents: int
    examples: list[str]


@dataclass(frozen=True, slots=True)
class Rejection:
    predicate: str
    agents: int
    details: list[Detail]


@dataclass(frozen=True, slots=True)
class Explanation:
    fits: int
    agents: int
    placements: list[Placement]
    rejections: list[Rejection]
    summary: str
    advice: list[str]

    @property
    def rejected(self) -> dict[str, int]:
        return {rejection.predicate: rejection.agents for rejection in self.rejections}


def explain(state: State, ask: Ask) -> Explanation:
    table = state.agents
    if not table:
        advice = ["Start an agent: `offerd agent --work-dir DIR`."]
        return Explanation(0, 0, [], [], "no agent is registered", advice)
    fits = count_fits(state, ask)
    counts = capacity(fits)
    rejected = [
        (predicate, [table.at(slot) for slot in rows.tolist()])
        for predicate, rows in rejections(state, fits)
    ]
    groups = [_group(state, ask, predicate, agents) for predicate, agents in rejected]
    rows = np.flatnonzero(counts)
    if not rows.size:
        advice = [predicate.advice(state, ask, agents) for predicate, agents in rejected]
        causes = ", ".join(f"{group.predicate}: {group.agents}" for group in groups)
        summary = f"it fits on no agent now ({causes})"
        return Explanation(0, len(table), [], groups, summary, list(filter(None, advice)))
    ranking = Ranking(state, ask)
    best = rows[np.argsort(-ranking.rank(rows), kind="stable")[:_PLACEMENTS]].tolist()
    placements = [
        Placement(table.at(slot).info.name, counts[slot].item(), float(ranking.score(slot)))
        for slot in best
    ]
    total = sum(counts.tolist())
    summary = f"{total} fit now, on {rows.size} of {len(table)} agents"
    return Explanation(total, len(table), placements, groups, summary, [])


def _group(state: State, ask: Ask, predicate: Predicate, agents: list[Agent]) -> Rejection:
    names = defaultdict(list)
    for agent in agents:
        names[predicate.why(state, ask, agent)].append(agent.info.name)
    commonest = sorted(names, key=lambda message: -len(names[message]))[:_MESSAGES]
    details = [Detail(each, len(names[each]), names[each][:_EXAMPLES]) for each in commonest]
    return Rejection(predicate.name, len(agents), details)
