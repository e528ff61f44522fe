"""A naive allocator: exact fractions, no index, and everything worked out anew each time.

It keeps its own books from what a test tells it. From the core it takes only what each agent's
gate withholds, and which agents a seat is kept off after a decline.
"""

from collections import Counter
from dataclasses import dataclass
from fractions import Fraction


@dataclass
class Want:
    shape: Counter
    left: int


class Reference:
    def __init__(self, state, role_weights):
        self.totals, self.free, self.connected = {}, {}, set()
        self.paths, self.wants, self.held = {}, {}, {}  # By framework.
        self._weights = {tuple(role.split("/")): weight for role, weight in role_weights.items()}
        self._counts = Counter()
        self._state = state

    def add_agent(self, name, resources):
        self.totals[name] = Counter(resources.quantities)
        self.free[name] = Counter(resources.counts)
        self.connected.add(name)

    def add_framework(self, name, role, weight):
        self.paths[name] = path = (*role.split("/"), ".", name)
        self._weights[path] = weight
        self.wants[name], self.held[name] = {}, Counter()

    def grant(self, framework, request, agent):
        want, path = self.wants[framework][request], self.paths[framework]
        want.left -= 1
        self.free[agent] -= want.shape
        self.held[framework] += want.shape
        self._counts.update(path[:depth] for depth in range(1, len(path) + 1))

    def release(self, framework, request, agent):
        shape = self.wants[framework][request].shape
        self.free[agent] += shape
        self.held[framework] -= shape

    def next_grant(self):
        """The first framework in DRF order whose request fits, and its oldest such request."""
        total = sum(self.totals.values(), Counter())
        for framework in sorted(self.paths, key=lambda name: self._rank(name, total)):
            for request, want in self.wants[framework].items():
                if want.left and any(self.fits(framework, want.shape, a) for a in self.connected):
                    return framework, request
        return None

    def fits(self, framework, shape, agent_name):
        agent, free = self._state.agents.by_id[agent_name], self.free[agent_name]
        [seat] = self._state.frameworks[framework].seats.values()
        return (
            agent_name in self.connected
            and all(need <= free[name] for name, need in shape.items())
            and all(shape[name] <= free[name] - kept for name, kept in agent.withheld.items())
            and seat not in agent.filters
            and seat not in agent.turns
        )

    def _rank(self, framework, total):
        path = self.paths[framework]
        return [self._key(path[:depth], total) for depth in range(1, len(path) + 1)]

    def _key(self, node, total):
        members = [name for name, path in self.paths.items() if path[: len(node)] == node]
        held = sum((self.held[name] for name in members), Counter())
        share = max((Fraction(held[name], total[name]) for name in total), default=Fraction(0))
        return share / self._weights.get(node, 1), self._counts[node], node[-1]
