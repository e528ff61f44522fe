"""What outlives a master. These are stored field by field, so a change here changes the format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from offerd.core.command import Command
from offerd.core.constraints import OfferConstraints
from offerd.core.fields import ResourceText
from offerd.core.names import DEFAULT_ROLE
from offerd.core.resources import MILLI
from offerd.core.rules import NO_RULES, Profile, Rules
from offerd.core.settings import RoleSettings
from offerd.core.status import Status, TaskState, Usage

DEFAULT_FAILOVER_MS = 3_600_000


@dataclass(frozen=True, slots=True)
class AgentInfo:
    id: str
    name: str
    resources: ResourceText
    hostname: str = ""
    attributes: Mapping[str, str] = field(default_factory=dict)
    version: str = ""
    boot_id: str = ""
    isolation: str = ""


@dataclass(frozen=True, slots=True)
class Drain:
    """An agent is to get no more work."""

    id: str  # The agent's.
    reason: str = ""


@dataclass(frozen=True, slots=True)
class RoleChange:
    role: RoleSettings
    instead_of: RoleSettings | None  # What the settings declared when it was made.

    @property
    def id(self) -> str:
        return self.role.name


@dataclass(frozen=True, slots=True)
class FrameworkInfo:
    id: str
    name: str
    roles: tuple[str, ...] = (DEFAULT_ROLE,)
    weight_milli: int = MILLI
    failover_ms: int = DEFAULT_FAILOVER_MS
    minimum_offer: ResourceText | None = None  # None: the cluster's.
    declares_requests: bool = False
    accepts_revocable: bool = False
    runs_jobs: bool = False  # A job runner, which lives in the core.
    offer_constraints: Mapping[str, OfferConstraints] = field(default_factory=dict)  # By role.
    principal: str = ""


@dataclass(eq=False, slots=True)
class Request:
    """A framework wants `total` tasks of one shape."""

    framework_id: str
    name: str
    role: str
    shape: ResourceText
    total: int
    serial: int  # Older requests have lower numbers, and are served first.
    rules: Rules = NO_RULES
    launched: int = 0
    offered: Annotated[int, Field(exclude=True)] = 0
    waiting_since_ms: Annotated[int, Field(exclude=True)] = 0  # Since its last offer, if any.
    rebalanced_ms: Annotated[int, Field(exclude=True)] = 0

    @property
    def id(self) -> str:
        return f"{self.framework_id}/{self.name}"

    @property
    def unplaced(self) -> int:
        return self.total - self.launched - self.offered


@dataclass(frozen=True, slots=True)
class Attempt:
    """An earlier run of a job's task."""

    number: int
    launch_id: str
    agent_id: str
    agent_name: str
    launched_ms: int
    started_ms: int | None
    ended_ms: int | None
    status: Status


@dataclass(eq=False, slots=True)
class Task:
    id: str  # The launch id, unique in the cluster.
    name: str  # The framework's own id for it.
    framework_id: str
    framework_name: str
    role: str
    agent_id: str
    agent_name: str
    resources: ResourceText
    launched_ms: int
    command: Command | None  # Dropped once it runs. A job holds one for all its tasks.
    principal: str = ""
    at_most_once: bool = False
    revocable: bool = False
    profile: Profile | None = None
    hostname: str = ""
    pools: tuple[str, ...] = ()  # The names of those that it draws on.
    request: str = ""  # The name of the request that it was launched for, if any.
    job_id: str = ""
    index: int = 0
    earlier: tuple[Attempt, ...] = ()  # The latest few.
    requeued: bool = False  # It has ended, and its job will run it again.
    gang_id: str = ""
    rank: int = 0
    deadline_ms: int | None = None  # When its time limit runs out.
    status: Status = field(default=Status(TaskState.STAGING))
    started_ms: int | None = None
    ended_ms: int | None = None
    kill_requested: bool = False
    kill_cause: Status | None = None  # Where the master itself wants it killed.
    evicted: bool = False  # The master wants its room back.
    usage: Usage | None = None
    acknowledged: bool = False

    @property
    def attempt(self) -> int:
        return self.earlier[-1].number + 1 if self.earlier else 1

    def as_attempt(self) -> Attempt:
        where = self.id, self.agent_id, self.agent_name
        when = self.launched_ms, self.started_ms, self.ended_ms
        return Attempt(self.attempt, *where, *when, self.status)


@dataclass(eq=False, slots=True)
class Job:
    """`count` tasks of one command. Those that wait have no record of their own."""

    id: str
    name: str
    user: str
    role: str
    shape: ResourceText
    command: Command
    count: int = 1
    rules: Rules = NO_RULES
    principal: str = ""
    submitted_ms: int = 0
    serial: int = 0
    killed: bool = False
    launched: int = 0  # Indexes that have had a first attempt.
    requeued: int = 0  # Of those, how many wait for another.
    cancelled: int = 0  # Killed before they were placed.
    outcomes: dict[TaskState, int] = field(default_factory=dict)  # Of the launched ones.
    first_failure: Status | None = None
    usage: Usage | None = None
    ended_ms: int | None = None

    @property
    def pending(self) -> int:
        return self.count - self.launched - self.cancelled + self.requeued

    @property
    def live(self) -> int:
        return self.launched - self.requeued - sum(self.outcomes.values())

    def task_name(self, index: int) -> str:
        return self.id if self.count == 1 else f"{self.id}.{index}"


Record = AgentInfo | Drain | RoleChange | FrameworkInfo | Request | Task | Job
