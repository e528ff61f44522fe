"""The scenario file: the master's settings, with agents and frameworks to run under them."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from offerd.core.books.records import AgentInfo, FrameworkInfo
from offerd.core.fields import Duration, Model, ResourceText, RoleName, Weight
from offerd.core.gate.load import Summary
from offerd.core.handlers.requests import MAX_TOTAL
from offerd.core.names import DEFAULT_ROLE, check_name
from offerd.core.resources import (
    MILLI,
    Resources,
    check_shape,
    parse_attributes,
    parse_scalar,
    to_milli,
)
from offerd.core.settings import Settings
from offerd.errors import Invalid
from offerd.sim.workload import MAX_AGENTS, MAX_FRAMEWORKS, Batch, Workload

# What one framework may be able to do. More would take gigabytes, or hours.
MAX_RUNNING = 1_000_000
MAX_LAUNCHES = 10_000_000


def _mib(value: object) -> object:
    return parse_scalar("mem", value) / MILLI if isinstance(value, str) else value


def _attributes(value: object) -> object:
    return parse_attributes(value) if isinstance(value, str) else value


Name = Annotated[
    str, Field(coerce_numbers_to_str=True), AfterValidator(partial(check_name, "name"))
]
Amount = Annotated[float, Field(ge=0, lt=1e12)]
Size = Annotated[Amount, BeforeValidator(_mib)]


class CpuLoad(Model):
    mean: Amount
    std: Amount = 0


class MemoryLoad(Model):
    mean: Size
    std: Size = 0


class OutsideLoad(Model):
    cpus: CpuLoad | None = None
    mem: MemoryLoad | None = None


class AgentGroup(Model):
    name: Name
    count: int | None = Field(default=None, ge=0, le=MAX_AGENTS)
    resources: ResourceText
    attributes: Annotated[dict[Name, Name], BeforeValidator(_attributes)] = Field(default={})
    load: OutsideLoad = OutsideLoad()

    @model_validator(mode="after")
    def _check_resources(self) -> Self:
        if not self.resources:
            raise Invalid('it has no resources: give some, such as "cpus:4;mem:8G"')
        for name, load in self.load:
            if load and name not in self.resources.quantities:
                raise Invalid(f"it has a load for {name}, but no {name} among its resources")
        return self

    @property
    def size(self) -> int:
        return 1 if self.count is None else self.count

    @property
    def names(self) -> list[str]:
        if self.count is None:
            return [self.name]
        return [f"{self.name}-{number}" for number in range(1, self.count + 1)]

    @property
    def summaries(self) -> dict[str, Summary]:
        """The core charges tasks at their requests, so a report need hold only the rest."""
        return {
            name: Summary(self.resources.quantities[name] / MILLI, load.mean, load.std, load.mean)
            for name, load in self.load
            if load
        }

    def room_for(self, shape: Resources) -> int:
        """At most this many tasks fit on the whole group."""
        has = self.resources.counts
        return self.size * min(has.get(name, 0) // need for name, need in shape.counts.items())


class FrameworkPlan(Model):
    name: Name
    role: RoleName = DEFAULT_ROLE
    weight: Weight = 1
    task: Annotated[ResourceText, AfterValidator(check_shape)]
    count: int = Field(default=1, ge=0, le=MAX_TOTAL)
    start_ms: Duration = Field(default=0, alias="start")
    duration_ms: Duration | None = Field(default=None, alias="duration")
    gang: bool = False

    @field_validator("gang")
    @classmethod
    def _refuse_gangs(cls, gang: bool) -> bool:
        if gang:
            raise Invalid("gangs are not supported yet; with false, tasks start one by one")
        return gang

    @property
    def info(self) -> FrameworkInfo:
        weight_milli = to_milli("weight", self.weight)
        return FrameworkInfo(
            self.name, self.name, (self.role,), weight_milli, declares_requests=True
        )

    @property
    def batch(self) -> Batch:
        return Batch(self.name, self.task, self.count, self.start_ms, self.duration_ms)

    def waves(self, until_ms: int | None) -> float:
        """How many of its tasks can run one after another."""
        if self.duration_ms is None:
            return 1
        if until_ms is None or not self.duration_ms:
            return math.inf
        return (until_ms - self.start_ms) // self.duration_ms + 1


class Scenario(Settings):
    until_ms: Duration | None = Field(default=None, alias="until")
    agents: tuple[AgentGroup, ...] = Field(default=(), alias="agent")
    frameworks: tuple[FrameworkPlan, ...] = Field(default=(), alias="framework")

    @model_validator(mode="after")
    def _check_parties(self) -> Self:
        if not self.agents and not self.frameworks:
            raise Invalid("there is nothing to simulate: add an [[agent]] and a [[framework]]")
        _check_limit("agents", sum(group.size for group in self.agents), MAX_AGENTS)
        _check_limit("frameworks", len(self.frameworks), MAX_FRAMEWORKS)
        _check_names("agent", (name for group in self.agents for name in group.names))
        _check_names("framework", (plan.name for plan in self.frameworks))
        for plan in self.frameworks:
            if plan.count > MAX_RUNNING:
                self._check_effort(plan)
        return self

    def _check_effort(self, plan: FrameworkPlan) -> None:
        at_once = min(plan.count, sum(group.room_for(plan.task) for group in self.agents))
        if at_once > MAX_RUNNING:
            raise Invalid(
                f"framework {plan.name!r} could run {at_once:,} tasks at once; the limit is "
                f"{MAX_RUNNING:,}: lower its count, or make its task larger"
            )
        if (
            at_once
            and (most := min(plan.count, at_once * plan.waves(self.until_ms))) > MAX_LAUNCHES
        ):
            raise Invalid(
                f"framework {plan.name!r} could start {most:,} tasks; the limit is "
                f"{MAX_LAUNCHES:,}: lower its count, or end the run sooner with `until`"
            )

    def workload(self) -> Workload:
        members = [(name, group) for group in self.agents for name in group.names]
        return Workload(
            settings=self,
            agents=[
                AgentInfo(name, name, group.resources, attributes=group.attributes)
                for name, group in members
            ],
            frameworks=[plan.info for plan in self.frameworks],
            batches=[plan.batch for plan in self.frameworks if plan.count],
            outside_load={name: load for name, group in members if (load := group.summaries)},
            until_ms=self.until_ms,
        )


def _check_limit(what: str, number: int, most: int) -> None:
    if number > most:
        raise Invalid(f"it has {number:,} {what}; the limit is {most:,}")


def _check_names(what: str, names: Iterable[str]) -> None:
    for name, uses in Counter(names).items():
        check_name(f"{what} name", name)
        if uses > 1:
            raise Invalid(f"{what} {name!r} is declared twice")
