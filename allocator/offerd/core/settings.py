"""The policy that the master's config file and a scenario both set."""

from typing import Literal, Self

from pydantic import Field, model_validator

from offerd.core.fields import Duration, Model, Period, ResourceText, RoleName, Weight
from offerd.core.resources import parse_resources
from offerd.errors import Invalid

GateMode = Literal["on", "strict", "off"]
ScorerName = Literal["safe-balance", "safe-overload", "spread", "pack"]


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


class TrackerSettings(Model):
    relations: int = Field(default=50, ge=1)
    expire_after_ms: Period = Field(default=3_600_000, alias="expire_after")


class RoleSettings(Model):
    name: RoleName
    weight: Weight = 1


class Settings(Model):
    tick_ms: Period = Field(default=1000, alias="tick")
    offer_timeout_ms: Period = Field(default=30_000, alias="offer_timeout")
    take_back_after_ms: Period = Field(default=2000, alias="take_back_after")
    agent_timeout_ms: Period = Field(default=600_000, alias="agent_timeout")
    minimum_offer: ResourceText = parse_resources("cpus:0.01;mem:32")
    scorer: ScorerName = "safe-balance"
    keep_tasks: int = Field(default=100_000, ge=1)
    keep_jobs: int = Field(default=10_000, ge=1)
    gate: GateSettings = GateSettings()
    tracker: TrackerSettings = TrackerSettings()
    roles: tuple[RoleSettings, ...] = Field(default=(), alias="role")

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        seen = set()
        for role in self.roles:
            if role.name in seen:
                raise Invalid(f"role {role.name!r} is declared twice")
            seen.add(role.name)
        return self
