"""One agent, from its start to its end."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from offerd.connection import Connection
from offerd.core.names import check_name
from offerd.core.resources import parse_attributes
from offerd.together import first_to_end, running
from offerd.v1.agent_pb2 import Register
from offerd.version import VERSION
from offerd.wire import encode_resources
from offerd_agent.config import AgentConfig
from offerd_agent.detect import advertised_resources, declared_resources
from offerd_agent.gpus.inventory import gpu_attributes, own_devices
from offerd_agent.gpus.pool import GpuPool
from offerd_agent.gpus.queue import GpuQueue
from offerd_agent.hostname import check_hostname
from offerd_agent.launcher_link import LauncherLink
from offerd_agent.launches import Launches
from offerd_agent.load.host import find_host
from offerd_agent.load.meter import Meter
from offerd_agent.load.sampler import Sampler
from offerd_agent.master_link import MasterLink
from offerd_agent.output import parse_max_output
from offerd_agent.workdir import claim

_STOP_SECONDS = 10  # For the tasks to die. The launcher sends SIGKILL long before that.
_FAREWELL_SECONDS = 1  # For the master to acknowledge that they did.


async def run_agent(
    config: AgentConfig,
    connection: Connection,
    reread: Callable[[], Connection] | None = None,
) -> None:
    """Serve until cancelled. `reread` gives the connection anew before each reconnection."""
    declared = declared_resources(config)
    max_output_bytes = parse_max_output(config.max_output)
    gpus = GpuPool(own_devices(declared, config))
    identity = Register(
        name=check_name("agent name", config.name or socket.gethostname()),
        hostname=config.hostname and check_hostname(config.hostname),
        attributes=gpu_attributes(gpus.devices) | parse_attributes(config.attributes),
        version=VERSION,
        transient=config.stop_tasks_on_exit,
    )
    with claim(config.work_dir) as work_dir:
        host = find_host()
        resources = advertised_resources(declared, config, host.capacity, len(gpus.devices))
        identity.agent_id = work_dir.agent_id
        identity.resources.extend(encode_resources(resources))
        launcher = LauncherLink(work_dir.launcher, config.stop_tasks_on_exit)
        news = asyncio.Event()
        gpu_queue = GpuQueue(gpus, launcher)
        launches = Launches(work_dir, identity.name, launcher, gpu_queue, max_output_bytes, news)
        try:
            await launches.attach()
            await gpus.look_for_outsiders(launcher.pid)
            with Meter(host, config, launcher) as meter:
                sampler = Sampler(meter, launches.live, gpus, news)
                link = MasterLink(identity, work_dir, launches, sampler, news)
                await _serve(link, config, connection, reread)
        finally:
            await launcher.close(wait_for_exit=config.stop_tasks_on_exit or not launches.live)


async def _serve(
    link: MasterLink,
    config: AgentConfig,
    connection: Connection,
    reread: Callable[[], Connection] | None,
) -> None:
    loops = (
        link.launches.follow_launcher(),
        link.launches.gpus.run(link.sampler.ask_for_report),
        link.sampler.run(),
        link.run(connection, reread),
    )
    async with running(*loops) as tasks:
        try:
            await first_to_end(tasks)
        finally:
            if config.stop_tasks_on_exit:
                await _stop_tasks(link)


async def _stop_tasks(link: MasterLink) -> None:
    launches = link.launches
    launches.stop_all()
    await _wait_while(lambda: bool(launches.live), _STOP_SECONDS)
    await _wait_while(lambda: link.registered and bool(launches.ended), _FAREWELL_SECONDS)


async def _wait_while(condition: Callable[[], bool], longest_seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(longest_seconds):
            while condition():
                await asyncio.sleep(0.01)
