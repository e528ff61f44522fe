"""An immutable bundle of named resources, and its algebra."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from offerd.core.names import DEFAULT_ROLE, check_name, check_role, is_within
from offerd.core.resources.amounts import MILLI, format_milli, to_milli
from offerd.core.resources.ranges import Ranges
from offerd.errors import Invalid

Value = int | Ranges | frozenset[str]
Quantities = Mapping[str, int]  # Thousandths by resource name, whatever the reservation.

_WELL_KNOWN = ("cpus", "mem", "disk", "ports", "gpus")
# Any name can be a resource, but these are all but certainly slips.
_SLIPS = {"cpu": "cpus", "cores": "cpus", "memory": "mem", "ram": "mem", "gpu": "gpus"}
_NAME = re.compile(r"\w[\w./-]*")
_ITEM = re.compile(r"[^\s,;{}]+")


class Overdraft(ArithmeticError):
    """More was subtracted than there is. Callers check first, so this is a bug."""


class Entry(NamedTuple):
    name: str
    value: Value  # A scalar is in thousandths.
    role: str = DEFAULT_ROLE


@lru_cache(maxsize=4096)
def split_key(key: str) -> tuple[str, str]:
    """Split "cpus(eng)" into a name and a role."""
    name, _, role = key.partition("(")
    return name, role[:-1] or DEFAULT_ROLE


class Resources:
    """Keys are spelled as in Mesos text: "cpus", or "cpus(eng)" where reserved. None is empty."""

    __slots__ = ("_counts", "_hash", "_quantities", "discrete", "scalars")

    def __init__(self, scalars: dict[str, int], discrete: dict[str, Any] | None = None) -> None:
        """Trust the arguments. Input from outside goes through `of`."""
        self.scalars = scalars
        self.discrete = discrete or {}  # `Ranges` or `frozenset[str]`, one kind to a key.
        self._quantities: Quantities | None = None
        self._counts: Quantities | None = None
        self._hash: int | None = None

    @staticmethod
    def of(entries: Iterable[Entry]) -> Resources:
        """Check entries and add them up."""
        kinds: dict[str, type] = {}
        scalars: dict[str, int] = {}
        discrete: dict[str, Any] = {}
        for entry in entries:
            name, value, role = _checked(entry)
            if kinds.setdefault(name, type(value)) is not type(value):
                raise Invalid(f"{name} is given as two different types")
            key = name if role == DEFAULT_ROLE else f"{name}({role})"
            if value and isinstance(value, int):
                scalars[key] = to_milli(name, (scalars.get(key, 0) + value) / MILLI)
            elif value:
                discrete[key] = discrete.get(key, value) | value
        return Resources(scalars, discrete)

    def __iter__(self) -> Iterator[Entry]:
        for key, value in (self.scalars | self.discrete).items():
            name, role = split_key(key)
            yield Entry(name, value, role)

    @property
    def quantities(self) -> Quantities:
        """The scalars by name. Shares are made of these."""
        if self._quantities is None:
            scalars = self.scalars
            self._quantities = _sum_by_name(scalars.items()) if self.has_reservations else scalars
        return self._quantities

    @property
    def counts(self) -> Quantities:
        """The quantities, and how many there are in each range or set, in thousandths too."""
        if not self.discrete:
            return self.quantities
        if self._counts is None:
            sizes = self.sizes
            self._counts = _sum_by_name(sizes.items()) if self.has_reservations else sizes
        return self._counts

    @property
    def sizes(self) -> dict[str, int]:
        """As `counts`, but by key."""
        sizes = self.scalars.copy()
        for key, value in self.discrete.items():
            sizes[key] = len(value) * MILLI
        return sizes

    @property
    def has_reservations(self) -> bool:
        return "(" in "".join(self.scalars) or "(" in "".join(self.discrete)

    def __add__(self, other: Resources) -> Resources:
        if not self or not other:
            return self or other
        scalars, discrete = self.scalars.copy(), self.discrete.copy()
        for key, milli in other.scalars.items():
            scalars[key] = scalars.get(key, 0) + milli
        for key, value in other.discrete.items():
            discrete[key] = discrete[key] | value if key in discrete else value
        return Resources(scalars, discrete)

    def __sub__(self, other: Resources) -> Resources:
        if other is self:
            return EMPTY
        if not self.contains(other):
            raise Overdraft(f"cannot take {other} from {self}")
        return self.without(other)

    def without(self, other: Resources) -> Resources:
        """Remove as much of `other` as there is."""
        scalars, discrete = self.scalars.copy(), self.discrete.copy()
        for key, milli in other.scalars.items():
            if scalars.get(key, 0) > milli:
                scalars[key] -= milli
            else:
                scalars.pop(key, None)
        for key, value in other.discrete.items():
            if discrete.get(key) is value:  # An offer of all the ports shares the agent's own.
                del discrete[key]
            elif type(discrete.get(key)) is type(value):
                discrete[key] -= value
                if not discrete[key]:
                    del discrete[key]
        return Resources(scalars, discrete)

    def contains(self, other: Resources) -> bool:
        for key, milli in other.scalars.items():
            if self.scalars.get(key, 0) < milli:
                return False
        for key, value in other.discrete.items():
            mine = self.discrete.get(key, ())
            if type(mine) is not type(value) or not value <= mine:
                return False
        return True

    @property
    def reserved(self) -> Resources:
        return self._where(lambda owner: owner != DEFAULT_ROLE)

    def usable_by(self, role: str) -> Resources:
        """What is unreserved, or reserved for `role` or one of its ancestors."""
        return self._where(lambda owner: owner == DEFAULT_ROLE or is_within(role, owner))

    def _where(self, keep_role: Callable[[str], bool]) -> Resources:
        return Resources(
            {key: milli for key, milli in self.scalars.items() if keep_role(split_key(key)[1])},
            {key: value for key, value in self.discrete.items() if keep_role(split_key(key)[1])},
        )

    def __bool__(self) -> bool:
        return bool(self.scalars or self.discrete)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Resources)
            and self.scalars == other.scalars
            and self.discrete == other.discrete
        )

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset((self.scalars | self.discrete).items()))
        return self._hash

    def __str__(self) -> str:
        values = self.scalars | self.discrete
        return ";".join(f"{key}:{_format(value)}" for key, value in values.items())

    def __repr__(self) -> str:
        return f"Resources({str(self)!r})"


EMPTY = Resources({})


def _checked(entry: Entry) -> Entry:
    name, value, role = entry
    if not _NAME.fullmatch(check_name("resource name", name)):
        raise Invalid(f"{name!r} is not a valid resource name: use letters, digits and '_./-'")
    meant = _SLIPS.get(name.lower(), name.lower())
    if meant != name and meant in _WELL_KNOWN:
        raise Invalid(f"unknown resource {name!r}; did you mean {meant!r}?")
    check_role(role)
    if name in ("cpus", "mem", "disk", "gpus") and not isinstance(value, int):
        raise Invalid(f"{name} must be a number")
    if isinstance(value, frozenset):
        for item in value:
            if not _ITEM.fullmatch(check_name(f"{name} item", item)):
                raise Invalid(f"{name} item {item!r} may not hold a space or any of ',;{{}}'")
    return entry


def _sum_by_name(amounts: Iterable[tuple[str, int]]) -> dict[str, int]:
    sums: dict[str, int] = {}
    for key, milli in amounts:
        name = split_key(key)[0]
        sums[name] = sums.get(name, 0) + milli
    return sums


def _format(value: Value) -> str:
    if isinstance(value, int):
        return format_milli(value)
    if isinstance(value, Ranges):
        return repr(value)
    return "{" + ",".join(sorted(value)) + "}"
