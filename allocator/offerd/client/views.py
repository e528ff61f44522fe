"""What the master reports, as plain values. Times are seconds since the Unix epoch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from offerd.core.resources import MILLI
from offerd.core.status import Status, TaskState
from offerd.v1 import operator_pb2 as pb
from offerd.v1.resources_pb2 import Resource
from offerd.wire import decode_resources, decode_status

# By resource name. `mem` and `disk` are in MiB; ranges and sets are counted.
Amounts = Mapping[str, float]


@dataclass(frozen=True, slots=True)
class ClusterInfo:
    version: str
    shared_paths: tuple[str, ...]
    gate_mode: str

    @staticmethod
    def decode(message: pb.GetClusterResponse) -> ClusterInfo:
        return ClusterInfo(message.version, tuple(message.shared_paths), message.gate_mode)


@dataclass(frozen=True, slots=True)
class Progress:
    """How many of a job's tasks are in each state."""

    id: str
    total: int
    pending: int
    running: int
    finished: int
    failed: int
    killed: int
    lost: int
    done: bool
    first_failure: Status | None

    @property
    def ended(self) -> int:
        return self.finished + self.failed + self.killed + self.lost

    @property
    def exit_code(self) -> int | None:
        """0 if every task succeeded; else a lone task's own code, or 1. None until all end."""
        if not self.done:
            return None
        if self.finished == self.total:
            return 0
        if self.total == 1 and self.first_failure:
            return self.first_failure.exit_code or 1
        return 1

    @staticmethod
    def decode(message: pb.WatchResponse) -> Progress:
        has_failure = message.HasField("first_failure")
        return Progress(
            id=message.id,
            total=message.total,
            pending=message.pending,
            running=message.running,
            finished=message.finished,
            failed=message.failed,
            killed=message.killed,
            lost=message.lost,
            done=message.done,
            first_failure=decode_status(message.first_failure) if has_failure else None,
        )


@dataclass(frozen=True, slots=True)
class Output:
    """A piece of what one task wrote."""

    task_id: str
    stdout: bytes
    stderr: bytes
    last: bool = False  # Nothing more of this task follows.
    error: str = ""  # Why its output cannot be read, if so.


@dataclass(frozen=True, slots=True)
class Transcript:
    """All that one task wrote."""

    task_id: str
    stdout: bytes
    stderr: bytes
    error: str
    truncated: bool


@dataclass(frozen=True, slots=True)
class Result:
    """A job that has ended, and its output."""

    progress: Progress
    output: tuple[Transcript, ...]

    @property
    def exit_code(self) -> int | None:
        return self.progress.exit_code

    @property
    def stdout(self) -> bytes:
        return b"".join(task.stdout for task in self.output)

    @property
    def stderr(self) -> bytes:
        return b"".join(task.stderr for task in self.output)


@dataclass(frozen=True, slots=True)
class Killed:
    id: str
    tasks: int  # Those that were pending or live.


@dataclass(frozen=True, slots=True)
class TaskInfo:
    id: str
    name: str
    state: TaskState
    agent: str | None
    exit_code: int | None
    reason: str
    message: str
    job_id: str | None
    framework: str
    role: str
    resources: Amounts
    launched_at: float | None
    ended_at: float | None

    @staticmethod
    def decode(message: pb.Task) -> TaskInfo:
        status = decode_status(message.status)
        return TaskInfo(
            id=message.id,
            name=message.name,
            state=status.state,
            agent=message.agent or None,
            exit_code=status.exit_code,
            reason=status.reason,
            message=status.message,
            job_id=message.job_id or None,
            framework=message.framework,
            role=message.role,
            resources=_count(message.resources),
            launched_at=_optional(message, "launched_at"),
            ended_at=_optional(message, "ended_at"),
        )


@dataclass(frozen=True, slots=True)
class TaskList:
    tasks: tuple[TaskInfo, ...]
    total: int  # How many match, whatever the limit.


@dataclass(frozen=True, slots=True)
class Load:
    """One resource of one agent, as the gate sees it."""

    capacity: float
    mean: float
    deviation: float
    risk: float
    headroom: float


@dataclass(frozen=True, slots=True)
class AgentInfo:
    name: str
    state: str
    hostname: str
    version: str
    attributes: Mapping[str, str]
    resources: str  # As Mesos text, with its ranges and reservations.
    total: Amounts
    allocated: Amounts
    offered: Amounts
    tasks: int
    load_state: str
    report_age_seconds: float | None
    load: Mapping[str, Load]

    @staticmethod
    def decode(message: pb.Agent) -> AgentInfo:
        return AgentInfo(
            name=message.name,
            state=message.state,
            hostname=message.hostname,
            version=message.version,
            attributes=dict(sorted(message.attributes.items())),
            resources=str(decode_resources(message.total)),
            total=_count(message.total),
            allocated=_count(message.allocated),
            offered=_count(message.offered),
            tasks=message.tasks,
            load_state=message.load_state,
            report_age_seconds=_optional(message, "report_age_seconds"),
            load={
                name: Load(load.capacity, load.mean, load.deviation, load.risk, load.headroom)
                for name, load in sorted(message.load.items())
            },
        )


@dataclass(frozen=True, slots=True)
class FrameworkInfo:
    """A framework in one of its roles."""

    id: str
    name: str
    role: str
    state: str
    kind: str
    weight: float
    dominant_share: float
    allocated: Amounts
    offered: Amounts
    running: int
    pending: int

    @staticmethod
    def decode(message: pb.Framework) -> FrameworkInfo:
        return FrameworkInfo(
            id=message.id,
            name=message.name,
            role=message.role,
            state=message.state,
            kind=message.kind,
            weight=message.weight,
            dominant_share=message.dominant_share,
            allocated=_amounts(message.allocated),
            offered=_amounts(message.offered),
            running=message.running,
            pending=message.pending,
        )


@dataclass(frozen=True, slots=True)
class Tally:
    """Offers or launches, added up."""

    count: int
    amounts: Amounts
    last_at: float

    @staticmethod
    def decode(message: pb.Tally) -> Tally:
        return Tally(message.count, _amounts(message.amounts), message.last_at)


@dataclass(frozen=True, slots=True)
class Relation:
    """What lately passed between one framework and one agent."""

    framework_id: str
    framework: str
    agent: str
    offered: Tally | None
    used: Tally | None

    @staticmethod
    def decode(message: pb.Relation) -> Relation:
        return Relation(
            framework_id=message.framework_id,
            framework=message.framework,
            agent=message.agent,
            offered=Tally.decode(message.offered) if message.HasField("offered") else None,
            used=Tally.decode(message.used) if message.HasField("used") else None,
        )


@dataclass(frozen=True, slots=True)
class RelationList:
    relations: tuple[Relation, ...]
    incomplete: bool  # Some may have been dropped to keep the record bounded.


@dataclass(frozen=True, slots=True)
class Placement:
    agent: str
    fits: int
    score: float


@dataclass(frozen=True, slots=True)
class Rejection:
    """Agents that one predicate rejects with one message."""

    predicate: str
    message: str
    agents: int
    examples: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Explanation:
    """Where a task fits, and why not elsewhere."""

    fits: int
    rejected: Mapping[str, int]  # The number of agents, by the first predicate to reject them.
    summary: str
    advice: tuple[str, ...]
    resources: Amounts
    role: str
    pending: int
    agents: int
    placements: tuple[Placement, ...]
    rejections: tuple[Rejection, ...]

    @staticmethod
    def decode(message: pb.ExplainResponse) -> Explanation:
        return Explanation(
            fits=message.fits,
            rejected={group.predicate: group.agents for group in message.rejections},
            summary=message.summary,
            advice=tuple(message.advice),
            resources=_count(message.resources),
            role=message.role,
            pending=message.pending,
            agents=message.agents,
            placements=tuple(Placement(p.agent, p.fits, p.score) for p in message.placements),
            rejections=tuple(
                Rejection(group.predicate, detail.message, detail.agents, tuple(detail.examples))
                for group in message.rejections
                for detail in group.details
            ),
        )


def _optional(message: Any, field: str) -> float | None:
    return getattr(message, field) if message.HasField(field) else None


def _count(resources: Iterable[Resource]) -> Amounts:
    counts = decode_resources(resources).counts
    return _amounts({name: milli / MILLI for name, milli in counts.items()})


def _amounts(amounts: Mapping[str, float]) -> Amounts:
    return {
        name: int(amount) if amount.is_integer() else amount
        for name, amount in sorted(amounts.items())
    }
