"""A master that is killed or frozen does not blame its agents."""

import asyncio
import signal
from contextlib import asynccontextmanager

import psutil
import pytest

import offerd
from offerd.core.resources import parse_resources
from offerd.core.status import TaskState
from offerd.v1 import framework_pb2 as pb
from offerd.v1.task_pb2 import Command
from offerd.wire import encode_resources
from tests.live import wait_until
from tests.recovery.support import bare_framework, lines
from tests.sdk.support import SMALL, until

TASKS = 200
AGENT = "cpus:2;mem:1024"
AGENT_TIMEOUT_SECONDS = 5
HASTY = f'agent_timeout = "{AGENT_TIMEOUT_SECONDS}s"\nreport = "300ms"\nheartbeat = "1s"'


@pytest.fixture
def marks(tmp_path):
    return tmp_path / "marks"


def submit(client, script, path, **options):
    return client.submit(["sh", "-c", script, str(path)], cpus=0.1, mem=16, role="lab", **options)


def policy(client):
    [lab] = [role for role in client.roles() if role.name == "lab"]
    return lab.weight, lab.guarantee, lab.limit


async def hold_an_offer(framework):
    shape = encode_resources(parse_resources(SMALL))
    await framework.send(set_request=pb.SetRequest(request_id="one", resources=shape, total=1))
    return await framework.next("offer")


async def check_refused(framework, offer):
    task = pb.TaskSpec(task_id="late", command=Command(argv=["true"]))
    await framework.send(accept=pb.Accept(offer_ids=[offer.offer_id], tasks=[task]))
    assert (await framework.next("refusal")).code == pb.REFUSAL_CODE_STALE_OFFER


@asynccontextmanager
async def nothing_harmed(cluster, marks):
    """Enter the block in mid-launch, with a long task on each agent and an offer standing."""
    pids = marks.with_name("pids")
    for name in ("a1", "a2"):
        cluster.start_agent(name, AGENT)
    with offerd.Client(cluster.connection) as client:
        client.set_role("lab", weight=3, guarantee="cpus:1", limit="cpus:3")
        before = policy(client)
        long = submit(client, 'echo $$ >> "$0"; exec sleep 600', pids, count=2, max_per={"host": 1})
        wait_until(lambda: len(lines(pids)) == 2, "the long tasks")
        sleepers = [psutil.Process(int(pid)) for pid in lines(pids)]
        async with bare_framework(cluster.connection) as framework:
            offer = await hold_an_offer(framework)
            short = submit(client, 'echo $OFFERD_TASK_INDEX >> "$0"; sleep 0.3', marks, count=TASKS)
            await until(lambda: lines(marks))
            yield
        assert client.wait(short).finished == TASKS
        async with bare_framework(cluster.connection, resume=framework.id) as framework:
            await check_refused(framework, offer)
        assert sorted(map(int, lines(marks))) == list(range(TASKS))
        wait_until(lambda: {agent.state for agent in client.agents()} == {"active"}, "both agents")
        assert [task.state for task in client.tasks(long).tasks] == [TaskState.RUNNING] * 2
        assert all(process.is_running() for process in sleepers)
        assert len(lines(pids)) == 2
        assert policy(client) == before
        assert before[0] == 3


async def test_a_master_killed_in_mid_launch(cluster, marks):
    cluster.start_master()
    async with nothing_harmed(cluster, marks):
        for _ in range(3):
            started = len(lines(marks))
            await until(lambda: len(lines(marks)) > started)  # noqa: B023
            cluster.master.kill()
            cluster.master.wait()
            assert len(lines(marks)) < TASKS
            cluster.start_master()


async def test_a_master_frozen_for_twice_the_agent_timeout(cluster, marks):
    """One agent's time was already running out, and it comes back during the freeze."""
    cluster.start_master(HASTY)
    async with nothing_harmed(cluster, marks):
        away = cluster.agents["a2"]
        with offerd.Client(cluster.connection) as client:
            away.send_signal(signal.SIGSTOP)
            try:
                wait_until(lambda: client.agents()[1].state != "active", "a2's absence")
                cluster.master.send_signal(signal.SIGSTOP)
                away.send_signal(signal.SIGCONT)
                await asyncio.sleep(2 * AGENT_TIMEOUT_SECONDS)
            finally:
                away.send_signal(signal.SIGCONT)
                cluster.master.send_signal(signal.SIGCONT)
