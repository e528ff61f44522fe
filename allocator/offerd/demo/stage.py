"""The demo's cluster, in this process and a temporary directory."""

import asyncio
import math
import os
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from offerd.client.blocking import Client
from offerd.client.views import AgentInfo, FrameworkInfo
from offerd.connection import Connection
from offerd.demo.burners import Burners
from offerd.demo.workload import SHAPE, Workload
from offerd.logs import start_logging
from offerd.master.config import MasterConfig
from offerd.master.server import serve
from offerd.together import running
from offerd_agent.agent import run_agent
from offerd_agent.config import AgentConfig
from offerd_agent.load.host import find_host
from offerd_agent.load.source import ProcessLoad

AGENTS = ("ash", "birch", "cedar")
LOADED_AGENT = "birch"
AGENT_CPUS = 6
WINDOW_SECONDS = 5
REPORT_SECONDS = 1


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
    def __init__(self, directory: Path, connection: Connection, cleanup: AsyncExitStack) -> None:
        self.connection = connection
        self.workload = Workload(connection)
        self.burners = Burners()
        self._directory = directory
        self._cleanup = cleanup
        self._client = cleanup.enter_context(Client(connection))
        self._background: list[asyncio.Task[None]] = []

    async def start_agents(self) -> None:
        # With at most one core each, one burner loads an agent on a machine of any size.
        parts = max(len(AGENTS), math.ceil(find_host().capacity.cpus))
        configs = [
            AgentConfig(
                self._directory / name,
                name,
                f"cpus:{AGENT_CPUS};mem:2G;gpus:0",
                task_user=str(os.geteuid()),
                host_parts=parts,
                host_part=part,
                stop_tasks_on_exit=True,
                outside_load=self.burners.load if name == LOADED_AGENT else ProcessLoad(),
            )
            for part, name in enumerate(AGENTS)
        ]
        await self._start(*(run_agent(config, self.connection) for config in configs))

    async def start_framework(self, name: str, weight: float) -> None:
        await self._start(self.workload.run(name, weight))

    async def look(self) -> Scene:
        for task in self._background:
            if task.done():
                task.result()
        frameworks, agents, reasons = await asyncio.to_thread(self._ask_master)
        hosts = [self._host(agent, reasons.get(agent.name, "")) for agent in agents]
        return Scene({each.name: each for each in frameworks}, {each.name: each for each in hosts})

    def _ask_master(self) -> tuple[list[FrameworkInfo], list[AgentInfo], dict[str, str]]:
        reasons = {
            agent: rejection.message
            for rejection in self._client.explain(resources=SHAPE).rejections
            if rejection.predicate == "gate"
            for agent in rejection.examples
        }
        return self._client.frameworks(), self._client.agents(), reasons

    def _host(self, agent: AgentInfo, gate_reason: str) -> Host:
        cpus = agent.load.get("cpus")
        load = cpus.mean / cpus.capacity if cpus else None
        tasks = self.workload.running_on(agent.name)
        return Host(agent.name, tasks, agent.tasks, load, gate_reason)

    async def _start(self, *loops: Coroutine[Any, Any, None]) -> None:
        self._background += await self._cleanup.enter_async_context(running(*loops))


@asynccontextmanager
async def set_stage() -> AsyncIterator[Stage]:
    """Start a master. All that is started later stops in reverse order, and the files go last."""
    async with AsyncExitStack() as cleanup:
        directory = Path(cleanup.enter_context(TemporaryDirectory(prefix="offerd-demo-")))
        start_logging(path=directory / "log")
        config = MasterConfig.model_validate(
            {
                "listen": "127.0.0.1:0",
                "http": "127.0.0.1:0",
                "report": REPORT_SECONDS,
                "gate": {"window": WINDOW_SECONDS},
            }
        )
        connection = await cleanup.enter_async_context(serve(config, directory / "master"))
        yield Stage(directory, connection, cleanup)
