"""Three agents, frameworks that always want more, and load from outside."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass

from offerd.demo.burners import Burners
from offerd.demo.theatre import Theatre
from offerd.demo.workload import SHAPE, Workload
from offerd.views import AgentInfo, FrameworkInfo
from offerd_agent.load.host import find_host
from offerd_agent.load.source import ProcessLoad

AGENTS = ("ash", "birch", "cedar")
LOADED_AGENT = "birch"
AGENT_CPUS = 6
WINDOW_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    tasks: Counter[str]  # By framework.
    booked: int
    load: float | None  # CPU use, as a part of what the agent really has.
    gate_reason: str  # Empty unless the gate turns tasks away.


@dataclass(frozen=True, slots=True)
class Scene:
    """The cluster at one moment."""

    frameworks: dict[str, FrameworkInfo]
    hosts: dict[str, Host]


class Stage:
    def __init__(self, theatre: Theatre) -> None:
        self.connection = theatre.connection
        self.workload = Workload(theatre.connection)
        self.burners = Burners()
        self._theatre = theatre
        self._client = theatre.client

    async def start_agents(self) -> None:
        # With at most one core each, one burner loads an agent on a machine of any size.
        parts = max(len(AGENTS), math.ceil(find_host().capacity.cpus))
        agents = [
            self._theatre.agent(
                name,
                f"cpus:{AGENT_CPUS};mem:2G",
                host_parts=parts,
                host_part=part,
                outside_load=self.burners.load if name == LOADED_AGENT else ProcessLoad(),
            )
            for part, name in enumerate(AGENTS)
        ]
        await self._theatre.start(*agents)

    async def start_framework(self, name: str, weight: float) -> None:
        await self._theatre.start(self.workload.run(name, weight))

    async def look(self) -> Scene:
        self._theatre.raise_any_failure()
        frameworks, agents, reasons = await asyncio.to_thread(self._ask_master)
        hosts = [self._host(agent, reasons.get(agent.name, "")) for agent in agents]
        return Scene({each.name: each for each in frameworks}, {each.name: each for each in hosts})

    def _ask_master(self) -> tuple[list[FrameworkInfo], list[AgentInfo], dict[str, str]]:
        reasons = {
            agent: detail.message
            for rejection in self._client.explain(resources=SHAPE).rejections
            if rejection.predicate == "gate"
            for detail in rejection.details
            for agent in detail.examples
        }
        return self._client.frameworks(), self._client.agents(), reasons

    def _host(self, agent: AgentInfo, gate_reason: str) -> Host:
        cpus = agent.load.get("cpus")
        load = cpus.mean / cpus.capacity if cpus else None
        tasks = self.workload.running_on(agent.name)
        return Host(agent.name, tasks, agent.tasks, load, gate_reason)
