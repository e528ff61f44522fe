"""What a simulation runs, whether it comes from a scenario or from a trace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from offerd.core.books.records import AgentInfo, FrameworkInfo
from offerd.core.gate.load import Summary
from offerd.core.resources import Resources
from offerd.core.settings import Settings

MAX_AGENTS = 100_000
MAX_FRAMEWORKS = 10_000


@dataclass(frozen=True, slots=True)
class Batch:
    """`count` like tasks that arrive together."""

    framework: str
    shape: Resources
    count: int
    arrival_ms: int
    duration_ms: int | None  # None: they never end.


@dataclass(frozen=True, slots=True)
class Workload:
    """Agents and frameworks have their name as their id."""

    settings: Settings
    agents: Sequence[AgentInfo]
    frameworks: Sequence[FrameworkInfo]
    batches: Sequence[Batch]  # In any order. Of two that arrive together, the first is older.
    outside_load: Mapping[str, Mapping[str, Summary]] = field(default_factory=dict)  # By agent.
    until_ms: int | None = None  # None: until nothing changes.


@dataclass(frozen=True, slots=True)
class Run:
    """One task of a batch, once it has started."""

    batch: Batch
    agent: str
    resources: Resources
    start_ms: int
