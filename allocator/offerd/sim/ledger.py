"""A second set of books, kept from launches alone. It measures a run, and audits the core."""

from collections import Counter
from dataclasses import dataclass, field

from offerd.core.resources import Quantities
from offerd.sim.workload import Run, Workload


class Overbooked(AssertionError):
    """The core launched more on an agent than it has. This is a bug."""


@dataclass(slots=True)
class Account:
    """The tasks of an agent, of a framework or of the cluster. Amounts are in thousandths."""

    running: int = 0
    finished: int = 0
    first_start_ms: int | None = None
    held: Counter[str] = field(default_factory=Counter)
    peak: Counter[str] = field(default_factory=Counter)

    def start(self, run: Run) -> None:
        self.running += 1
        if self.first_start_ms is None:
            self.first_start_ms = run.start_ms
        for name, milli in run.resources.counts.items():
            self.held[name] += milli
            self.peak[name] = max(self.peak[name], self.held[name])

    def end(self, run: Run) -> None:
        self.running -= 1
        self.finished += 1
        self.held.subtract(run.resources.counts)


class Ledger:
    def __init__(self, workload: Workload) -> None:
        self.cluster = Account()
        self.agents = {info.id: Account() for info in workload.agents}
        self.frameworks = {info.id: Account() for info in workload.frameworks}
        self.waits_ms: dict[str, Counter[int]] = {name: Counter() for name in self.frameworks}
        self.work_milli_ms: Counter[str] = Counter()  # Of the tasks that finished.
        self.totals: Counter[str] = Counter()
        for info in workload.agents:
            self.totals.update(info.resources.quantities)
        self._capacities = {info.id: info.resources.counts for info in workload.agents}

    def started(self, run: Run) -> None:
        for account in self._accounts(run):
            account.start(run)
        self.waits_ms[run.batch.framework][run.start_ms - run.batch.arrival_ms] += 1
        for name, milli in self.agents[run.agent].held.items():
            if milli > self._capacities[run.agent].get(name, 0):
                raise Overbooked(f"{name} is overbooked on {run.agent} at {run.start_ms} ms")

    def ended(self, run: Run) -> None:
        for account in self._accounts(run):
            account.end(run)
        for name, milli in run.resources.quantities.items():
            self.work_milli_ms[name] += milli * (run.batch.duration_ms or 0)

    def dominant_share(self, amounts: Quantities) -> float:
        shares = (amounts.get(name, 0) / total for name, total in self.totals.items())
        return max(shares, default=0.0)

    def _accounts(self, run: Run) -> tuple[Account, ...]:
        return self.cluster, self.agents[run.agent], self.frameworks[run.batch.framework]
