"""Ranks the agents where a task fits. A scorer gives 0 to 1, for one row or for many."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offerd.core.books.attributes import Mask
from offerd.core.placement.query import Query
from offerd.core.risk import overload_risks

RowIndexes = NDArray[np.intp]
Rows = int | RowIndexes
Scores = Any  # A float for one row, an array for many.
Scorer = Callable[[Query, Rows], Scores]

# Each step outweighs all that is compared after it.
_PRIORITY_STEP = 2.0
_BUCKET_STEP = 2.0**20


def pack(query: Query, rows: Rows) -> Scores:
    """How full the agent would be, on average over what the task needs."""
    return 1 - spread(query, rows)


def spread(query: Query, rows: Rows) -> Scores:
    """How empty the agent would be, on average over what the task needs."""
    free, total, needs = query.state.agents.free, query.state.agents.total, query.shape.scalars
    left = ((free[name][rows] - need) / total[name][rows] for name, need in needs.items())
    return sum(left) / len(needs)


def safe_balance(query: Query, rows: Rows) -> Scores:
    """Favours low and steady load."""
    sigma = query.state.agents.sigma
    larger, root = (max, math.sqrt) if isinstance(rows, int) else (np.maximum, np.sqrt)
    cpus = _mu(query, "cpus", rows) + root(_at(sigma["cpus"], rows))
    mem = _mu(query, "mem", rows) + root(_at(sigma["mem"], rows))
    return larger(1 - larger(cpus, mem) / 2, 0)


def safe_overload(query: Query, rows: Rows) -> Scores:
    """Favours the least use of the risk budget."""
    spent = (
        overload_risks(_mu(query, name, rows), query.state.agents.sigma[name][rows], each.threshold)
        / each.risk
        for name, each in query.state.gate.budgets.items()
    )
    return 1 - np.sqrt(np.minimum(np.maximum(*spent), 1))


def interference(query: Query, rows: Rows) -> Scores:
    """Favours hosts whose tasks press least on memory. Among equals, low and steady load."""
    quiet = query.state.agents.scores["interference"][rows]
    return 0.999 * quiet + 0.001 * safe_balance(query, rows)


def _mu(query: Query, name: str, rows: Rows) -> Scores:
    table = query.state.agents
    left = _at(table.free.of(name), rows) - query.shape.scalars.get(name, 0)
    return _at(table.mu_when_full[name], rows) - left * _at(table.mu_per_milli[name], rows)


def _at(column: NDArray[Any], rows: Rows) -> Scores:
    """For one row, a plain number: arithmetic on NumPy's scalars is several times slower."""
    return column.item(rows) if isinstance(rows, int) else column[rows]


SCORERS: dict[str, Scorer] = {
    "pack": pack,
    "spread": spread,
    "safe-balance": safe_balance,
    "safe-overload": safe_overload,
    "interference": interference,
}


def buckets(rows: int, prefer: Sequence[Mask], avoid: Sequence[Mask]) -> NDArray[np.int64]:
    """Higher for more preferences met, and among equals for fewer things to avoid."""
    zeros = np.zeros(rows, np.int64)
    return sum(prefer, zeros) * (len(avoid) + 1) - sum(avoid, zeros)


class Ranking:
    """Compares in turn what is preferred, what is avoided, the spread, and the score."""

    def __init__(self, query: Query) -> None:
        self._query = query
        table, rules = query.state.agents, query.rules
        self._scorer = SCORERS[rules.scorer or query.state.settings.scorer]
        prefer = [table.attributes.meeting(each) for each in rules.prefer]
        avoid = [table.attributes.meeting(each) for each in rules.avoid]
        # offerd's own dislikes count only among agents that the request's leave equal.
        unwise = [~table.flags.of("measured")]  # Unknown load is not zero load.
        if "gpus" in table.total and "gpus" not in query.shape.scalars:
            unwise += [table.total["gpus"] > 0] * 2  # Their CPUs are what makes the GPUs usable.
        asked = (
            buckets(len(table.rows), prefer, avoid) * (len(unwise) + 1) if prefer or avoid else 0
        )
        self._buckets = (asked + buckets(len(table.rows), (), unwise)) * _BUCKET_STEP

    def score(self, row: int) -> float:
        return float(self._scorer(self._query, row))

    def rank(self, rows: Rows) -> Scores:
        """Higher is better."""
        return _at(self._buckets, rows) + self._scorer(self._query, rows)

    def priorities(self) -> Scores:
        """To be added to the ranks: lower where more of the request's tasks are nearby."""
        tally, zeros = self._query.tally, np.zeros(len(self._buckets))
        nearby = (tally.by_row(each) for each in self._query.rules.spread if tally)
        return -_PRIORITY_STEP * sum(nearby, zeros)
