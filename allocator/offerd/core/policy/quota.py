"""Limits at every level of the role tree, and headroom for the guarantees that are unmet.

A role *consumes* what its subtree holds, in tasks and offers, plus its reservations that lie idle.
Its *claim* is the part of its guarantee that neither that nor its children's claims cover. The
sum of all claims is kept free of reservations, and a role may draw on those of its own lineage.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from offerd.core.books.holds import NO_HOLDS, Holds
from offerd.core.books.records import AgentInfo
from offerd.core.books.table import AgentTable
from offerd.core.names import is_within, lineage
from offerd.core.policy.roles import Roles
from offerd.core.resources import Quantities, Resources, cap, split_key


@dataclass(frozen=True, slots=True)
class Allowance:
    """How much more a role may be offered. A resource that is not named has no bound."""

    in_all: Quantities = field(default_factory=dict)
    unreserved: Quantities = field(default_factory=dict)  # Never more than `in_all`.

    def trim(self, resources: Resources) -> Resources:
        reserved = resources.reserved if resources.has_reservations else None
        rest = resources - reserved if reserved else resources
        for name, milli in self.unreserved.items():
            rest = cap(rest, name, milli)
        if reserved:
            rest += reserved
            for name, milli in self.in_all.items():
                rest = cap(rest, name, milli)
        return rest


UNBOUNDED = Allowance()


class Quota:
    def __init__(self, roles: Roles, table: AgentTable, *, at_rest: bool = False) -> None:
        """`at_rest` counts as if every task and offer had ended."""
        self.roles = roles
        self.claimed: Counter[str] = Counter()  # The sum of all claims.
        self._table = table
        self._at_rest = at_rest
        self._idle_reserved: Quantities = table.idle_reserved
        if at_rest:
            self._idle_reserved = {k: each.sum().item() for k, each in table.total_reserved.items()}
        self._resting: Quota | None = None
        self._held: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._claims: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._claims_below: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._available: dict[str, int] = {}
        for role in sorted(filter(None, roles.promised), key=lambda each: -each.count("/")):
            self._update_claims(role)
        for role, resources in table.bookings() if roles.has_quota and not at_rest else ():
            self.charge(role, resources, +1)

    def charge(self, role: str, resources: Resources, sign: int) -> None:
        """Follow the table, which has just set `resources` aside (+1) or got them back (-1)."""
        for each in lineage(role):
            held = self._held[each]
            for name, milli in resources.counts.items():
                held[name] += sign * milli
            if sign < 0 and not held.total():
                del self._held[each]
        self.notice_reservations(role)
        if self._available:
            for key, milli in resources.sizes.items():
                if key in self._available:
                    self._available[key] -= sign * milli

    def notice_reservations(self, owner: str) -> None:
        for role in lineage(owner):
            if role in self.roles.promised:
                self._update_claims(role)

    def notice_agent(self, info: AgentInfo) -> None:
        """Call when an agent has come or gone: its reservations count toward guarantees."""
        for key in info.resources.reserved.sizes if info.resources.has_reservations else ():
            self.notice_reservations(split_key(key)[1])

    def look_afresh(self) -> None:
        """Agents and their load change with no charge, so each pass counts what is free anew."""
        self._available.clear()
        self._resting = None

    def allowance(self, role: str, holds: Holds = NO_HOLDS) -> Allowance:
        """What holds need is kept under their limits, and beside what guarantees need."""
        if not self.roles.has_quota:
            return UNBOUNDED
        in_all: dict[str, int] = {}
        unreserved: dict[str, int] = {}
        for each, name, limit in self.limits(role):
            left = max(limit - self.held(each, name) - holds.kept_under(each, name), 0)
            in_all[name] = min(left, in_all.get(name, left))
            left = max(left - self.idle_reserved(each, name), 0)
            unreserved[name] = min(left, unreserved.get(name, left))
        for name, claimed in self.claimed.items():
            if claimed > (own := self.claim(role, name)):
                drawn, beyond = self.kept_for_holds(holds, name)
                own -= sum(drawn.get(each, 0) for each in lineage(role)) if drawn else 0
                left = own + max(self.available(name) - claimed - beyond, 0)
                unreserved[name] = min(left, unreserved.get(name, left))
        return Allowance(in_all, unreserved)

    def kept_for_holds(self, holds: Holds, name: str) -> tuple[dict[str, int], int]:
        """How much of each role's claim the held requests will take, and how much beyond those."""
        drawn: dict[str, int] = {}
        beyond = 0
        for hold in holds.agents:
            need = hold.total.get(name, 0)
            for role in filter(self._claims.__contains__, lineage(hold.seat.role)):
                part = min(need, self._claims[role][name] - drawn.get(role, 0))
                drawn[role] = drawn.get(role, 0) + part
                need -= part
            beyond += need
        return drawn, beyond

    def limits(self, role: str) -> Iterator[tuple[str, str, int]]:
        """Each limit on `role`: whose it is, on what, and how much."""
        for each in lineage(role):
            for name, milli in self.roles.policy(each).limit.items():
                yield each, name, milli

    def is_at_limit(self, role: str, needs: Quantities) -> bool:
        """Whether some limit leaves no room for this much."""
        room = self.allowance(role).in_all
        return any(needs.get(name, 0) > milli for name, milli in room.items())

    def held(self, role: str, name: str) -> int:
        return self._held[role][name] if role in self._held else 0

    def idle_reserved(self, role: str, name: str) -> int:
        return sum(
            milli
            for key, milli in self._idle_reserved.items()
            if split_key(key)[0] == name and is_within(split_key(key)[1], role)
        )

    def claim(self, role: str, name: str) -> int:
        """How much of what is kept for guarantees `role` may take."""
        return sum(self._claims[each][name] for each in lineage(role) if each in self._claims)

    def claimants(self, name: str) -> list[str]:
        claims = {role: claims[name] for role, claims in self._claims.items() if claims[name]}
        return sorted(claims, key=lambda role: (-claims[role], role))

    def is_owed(self, role: str, names: Collection[str]) -> bool:
        """Whether the role's guarantee covers some of these resources, and is met in none."""
        guaranteed = {name for each in lineage(role) for name in self.roles.policy(each).guarantee}
        covered = guaranteed.intersection(names)
        return bool(covered) and all(self.claim(role, name) for name in covered)

    def available(self, name: str) -> int:
        """What could be offered to any role now."""
        if name not in self._available:
            table = self._table
            free = (table.total if self._at_rest else table.free).of(name)
            by_key = table.total_reserved if self._at_rest else table.reserved
            reserved = sum(each for key, each in by_key.items() if split_key(key)[0] == name)
            usable = np.minimum(free - reserved, free - table.withheld.of(name))
            on_agents = np.maximum(usable, 0)[table.in_service].sum().item()
            pooled = sum(p.size if self._at_rest else p.free for p in table.pools.providing(name))
            self._available[name] = on_agents + pooled
        return self._available[name]

    def could_ever_have(self, role: str, needs: Quantities) -> bool:
        """Whether limits and others' guarantees would allow this much once running tasks end."""
        if not self.roles.has_quota:
            return True
        resting = self._resting = self._resting or Quota(self.roles, self._table, at_rest=True)
        allowance = resting.allowance(role)
        most = Counter(allowance.unreserved)
        for key, milli in resting._idle_reserved.items():
            name, owner = split_key(key)
            if name in most and is_within(role, owner):
                most[name] += milli
        return all(
            needs.get(name, 0) <= n for name, n in (*most.items(), *allowance.in_all.items())
        )

    def _update_claims(self, role: str) -> None:
        claims, below = self._claims[role], self._claims_below[role]
        for name, guarantee in self.roles.policy(role).guarantee.items():
            consumed = self.held(role, name) + self.idle_reserved(role, name)
            if change := max(guarantee - consumed - below[name], 0) - claims[name]:
                claims[name] += change
                self.claimed[name] += change
                for ancestor in lineage(role)[1:]:
                    self._claims_below[ancestor][name] += change
