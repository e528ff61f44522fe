"""The policy that the master's config file and a scenario both set."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from offerd.core.durations import DAY_MS
from offerd.core.fields import (
    Amounts,
    Constraints,
    Duration,
    Model,
    Period,
    ResourceText,
    RoleName,
    Size,
    Weight,
)
from offerd.core.resources import MILLI, Entry, Resources, parse_resources
from offerd.core.rules import ScorerName
from offerd.errors import Invalid

GateMode = Literal["on", "strict", "off"]


def _resource_name(name: str) -> str:
    Resources.of([Entry(name, MILLI)])
    return name


ResourceName = Annotated[str, AfterValidator(_resource_name)]


class Budget(Model):
    """Use may exceed `threshold` of the capacity with a probability of at most `risk`."""

    threshold: float = Field(default=0.9, gt=0, le=1)
    risk: float = Field(default=0.3, gt=0, lt=1)


class GateSettings(Model):
    mode: GateMode = "on"
    cpus: Budget = Budget()
    mem: Budget = Budget()
    forecast_weight: float = Field(default=0.2, ge=0, le=1)
    window_ms: Period = Field(default=30_000, alias="window")
    stale_after_ms: Period = Field(default=30_000, alias="stale_after")
    warm_up_ms: Duration = Field(default=900_000, alias="warm_up")

    @property
    def budgets(self) -> dict[str, Budget]:
        return {"cpus": self.cpus, "mem": self.mem}


class LendingSettings(Model):
    """The gate's defaults would leave lent hosts overloaded, so these are far stricter."""

    cpus: Budget = Budget(risk=0.01)
    mem: Budget = Budget(risk=0.001)
    window_ms: Period = Field(default=DAY_MS, alias="window")
    max_ratio: float = Field(default=4, ge=1, le=1000)  # Of all bookings to what an agent has.
    grace_ms: Duration = Field(default=10_000, alias="grace")  # The most that an eviction gives.
    cpu_pressure_ms: Period = Field(default=15_000, alias="cpu_pressure")

    @field_validator("cpus", "mem")
    @classmethod
    def _keep_strict_risk(cls, budget: Budget, field: ValidationInfo) -> Budget:
        """Naming only a threshold must not bring in the gate's loose risk."""
        if "risk" in budget.model_fields_set:
            return budget
        strict: Budget = cls.model_fields[field.field_name or ""].default
        return strict.model_copy(update={"threshold": budget.threshold})

    @property
    def budgets(self) -> dict[str, Budget]:
        return {"cpus": self.cpus, "mem": self.mem}


class ScaleDownSettings(Model):
    every_ms: Duration = Field(default=60_000, alias="every")  # Zero: only when someone asks.
    utilization: float = Field(default=0.5, ge=0, le=1)  # An agent booked beyond this stays.
    unneeded_for_ms: Duration = Field(default=600_000, alias="unneeded_for")
    min_agents: int = Field(default=0, ge=0)


class TrackerSettings(Model):
    relations: int = Field(default=50, ge=1)
    expire_after_ms: Period = Field(default=3_600_000, alias="expire_after")


class Limits(Model):
    """For each principal."""

    queued_tasks: int = Field(default=100_000_000, ge=1)
    open_jobs: int = Field(default=100_000, ge=1)
    frameworks: int = Field(default=10_000, ge=1)
    shipped_mib: Size = Field(default=256, ge=1, alias="shipped_size")
    calls_per_second: float = Field(default=2000, gt=0)
    stream_calls_per_second: float = Field(default=20_000, gt=0)


class ChildDefaults(Model):
    """What a role may set for itself, and for each child that does not."""

    weight: Weight | None = None  # None: 1.
    limit: Amounts = Field(default={})
    time_limit_ms: Period | None = Field(default=None, alias="time_limit")
    max_time_limit_ms: Period | None = Field(default=None, alias="max_time_limit")
    borrow: bool | None = None  # Whether work beyond its limit runs as revocable. None: no.


class RoleSettings(ChildDefaults):
    name: RoleName
    guarantee: Amounts = Field(default={})
    children: ChildDefaults = ChildDefaults()


class PoolSettings(Model):
    name: ResourceName
    resource: ResourceName | None = None  # What tasks ask for. None: the pool's name.
    size: float = Field(ge=0, le=1e12)
    agents: Constraints = ()  # Which agents it stands behind.

    @property
    def provides(self) -> str:
        return self.resource or self.name

    @model_validator(mode="after")
    def _check_resource(self) -> Self:
        if self.provides in ("cpus", "mem", "disk", "gpus", "ports"):
            raise Invalid(f"{self.provides} belongs to agents, and cannot be a shared pool")
        return self


class Settings(Model):
    tick_ms: Period = Field(default=1000, alias="tick")
    offer_timeout_ms: Period = Field(default=30_000, alias="offer_timeout")
    take_back_after_ms: Period = Field(default=2000, alias="take_back_after")
    agent_timeout_ms: Period = Field(default=600_000, alias="agent_timeout")
    unreachable_after_ms: Period = Field(default=75_000, alias="unreachable_after")
    unreachable_per_minute: int = Field(default=20, ge=1, le=10**6)
    patience_ms: Duration = Field(default=30_000, alias="patience")
    exclude_from_shares: tuple[ResourceName, ...] = ()
    minimum_offer: ResourceText = parse_resources("cpus:0.01;mem:32")
    scorer: ScorerName = "safe-balance"
    keep_tasks: int = Field(default=100_000, ge=1)
    keep_jobs: int = Field(default=10_000, ge=1)
    keep_for_ms: Period = Field(default=7 * DAY_MS, alias="keep_for")
    limits: Limits = Limits()
    gate: GateSettings = GateSettings()
    lending: LendingSettings = LendingSettings()
    scale_down: ScaleDownSettings = ScaleDownSettings()
    tracker: TrackerSettings = TrackerSettings()
    roles: tuple[RoleSettings, ...] = Field(default=(), alias="role")
    pools: tuple[PoolSettings, ...] = Field(default=(), alias="pool")

    @property
    def silence_ms(self) -> int:
        """How long a disconnected agent has before it is unreachable."""
        return min(self.unreachable_after_ms, self.agent_timeout_ms)

    @property
    def lease_ms(self) -> int:
        """An at-most-once task's time without its master. The margin is for the kill."""
        return self.silence_ms * 4 // 5

    @model_validator(mode="after")
    def _check_unique(self) -> Self:
        for what, tables in (("role", self.roles), ("pool", self.pools)):
            for name, uses in Counter(table.name for table in tables).items():
                if uses > 1:
                    raise Invalid(f"{what} {name!r} is declared twice")
        return self
