"""Ranks the agents where a task fits. A scorer gives 0 to 1, for one row or for many."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offerd.core.placement.ask import Ask
from offerd.core.risk import overload_risks
from offerd.core.settings import ScorerName
from offerd.core.state import State

Rows = int | NDArray[np.intp]
Scores = Any  # A float for one row, an array for many.
Scorer = Callable[[State, Ask, Rows], Scores]

_BUCKET = 2  # Wider than any score, so that a score only ranks agents within one bucket.


def pack(state: State, ask: Ask, rows: Rows) -> Scores:
    """How full the agent would be, on average over what the task needs."""
    return 1 - spread(state, ask, rows)


def spread(state: State, ask: Ask, rows: Rows) -> Scores:
    """How empty the agent would be, on average over what the task needs."""
    free, total, needs = state.agents.free, state.agents.total, ask.shape.scalars
    left = ((free[name][rows] - need) / total[name][rows] for name, need in needs.items())
    return sum(left) / len(needs)


def safe_balance(state: State, ask: Ask, rows: Rows) -> Scores:
    """Favours low and steady load."""
    sigma = state.agents.sigma
    larger, root = (max, math.sqrt) if isinstance(rows, int) else (np.maximum, np.sqrt)
    cpus = _mu(state, ask, "cpus", rows) + root(_at(sigma["cpus"], rows))
    mem = _mu(state, ask, "mem", rows) + root(_at(sigma["mem"], rows))
    return larger(1 - larger(cpus, mem) / 2, 0)


def safe_overload(state: State, ask: Ask, rows: Rows) -> Scores:
    """Favours the least use of the risk budget."""
    spent = (
        overload_risks(_mu(state, ask, name, rows), state.agents.sigma[name][rows], each.threshold)
        / each.risk
        for name, each in state.gate.budgets.items()
    )
    return 1 - np.sqrt(np.minimum(np.maximum(*spent), 1))


def _mu(state: State, ask: Ask, name: str, rows: Rows) -> Scores:
    table = state.agents
    left = _at(table.free.of(name), rows) - ask.shape.scalars.get(name, 0)
    return _at(table.mu_when_full[name], rows) - left * _at(table.mu_per_milli[name], rows)


def _at(column: NDArray[Any], rows: Rows) -> Scores:
    """For one row, a plain number: arithmetic on NumPy's scalars is several times slower."""
    return column.item(rows) if isinstance(rows, int) else column[rows]


SCORERS: dict[ScorerName, Scorer] = {
    "pack": pack,
    "spread": spread,
    "safe-balance": safe_balance,
    "safe-overload": safe_overload,
}


class Ranking:
    """Compares three buckets in turn: what is preferred, what is avoided, and the score."""

    def __init__(self, state: State, ask: Ask) -> None:
        self._state, self._ask = state, ask
        self._scorer = SCORERS[state.settings.scorer]
        prefer: list[NDArray[np.bool_]] = []
        avoid = [~state.agents.flags.of("measured")]  # Unknown load is not zero load.
        met = sum(prefer) * (len(avoid) + 1) - sum(avoid, np.zeros(1, np.int64))
        self._buckets = met * float(_BUCKET)

    def score(self, rows: Rows) -> Scores:
        return self._scorer(self._state, self._ask, rows)

    def rank(self, rows: Rows) -> Scores:
        """Higher is better."""
        return self._buckets[rows] + self._scorer(self._state, self._ask, rows)
