"""Agents' attributes as columns, built when first asked for."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offerd.core.books.parties import Agent
from offerd.core.constraints import Constraint

Mask = NDArray[np.bool_]


class Grouping(NamedTuple):
    values: list[str | None]  # Agents that lack the attribute make up the group None.
    codes: NDArray[np.intp]  # Each row's index into `values`.


class Attributes:
    def __init__(self, rows: Sequence[Agent | None]) -> None:
        self._rows = rows
        self.grouping = lru_cache(maxsize=64)(self._grouping)
        self.meeting = lru_cache(maxsize=256)(self._meeting)

    def forget(self) -> None:
        """Call when an agent comes, goes or changes."""
        self.grouping.cache_clear()
        self.meeting.cache_clear()

    def meeting_all(self, constraints: Iterable[Constraint]) -> Mask:
        everyone = np.ones(len(self._rows), np.bool_)
        return reduce(np.logical_and, map(self.meeting, constraints), everyone)

    def meeting_any(self, groups: Sequence[Iterable[Constraint]]) -> Mask:
        return reduce(np.logical_or, map(self.meeting_all, groups or [()]))

    def _grouping(self, attribute: str) -> Grouping:
        index: dict[str | None, int] = {}
        values = (agent.attribute(attribute) if agent else None for agent in self._rows)
        codes = np.array([index.setdefault(value, len(index)) for value in values], np.intp)
        return Grouping(list(index), codes)

    def _meeting(self, constraint: Constraint) -> Mask:
        values, codes = self.grouping(constraint.attribute)
        return np.array([constraint.holds_for(value) for value in values], np.bool_)[codes]
