"""Masters that restart and streams that break: nothing is lost, and nothing runs twice."""

import asyncio
import signal

import pytest

from offerd import Framework, Offer, Rescind, TaskSpec, TaskState, Update
from tests.sdk.support import (
    FOREVER,
    SMALL,
    listed,
    mark,
    next_event,
    next_outcome,
    proxied,
    tasks_on_agents,
    until,
    wait_for_file,
)

WHOLE_AGENT = "cpus:4"


@pytest.fixture
async def behind_proxy(running_cluster):
    async with (
        proxied(running_cluster) as (proxy, connection),
        Framework("proxied", connection=connection) as framework,
    ):
        yield proxy, framework


def start(cluster, config=""):
    cluster.start_master(config)
    cluster.start_agent()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
async def test_a_master_restart_in_mid_launch(cluster, tmp_path, stop):
    start(cluster)
    async with Framework("steady", connection=cluster.connection) as framework:
        survivor = framework.launch(wait_for_file(tmp_path / "go"), SMALL)
        victim = framework.launch(FOREVER, SMALL)
        await victim.started()
        tasks = [framework.launch(mark(tmp_path / "ran", n), "cpus:0.5") for n in range(150)]
        await tasks[40]
        cluster.master.send_signal(stop)
        await until(lambda: not framework.connected and cluster.master.poll() is not None)

        victim.kill()
        tasks.append(framework.launch(mark(tmp_path / "ran", 150), "cpus:0.25"))
        await asyncio.to_thread(cluster.start_master)
        (tmp_path / "go").touch()
        statuses = await asyncio.gather(survivor, *tasks)
        assert {status.state for status in statuses} == {TaskState.FINISHED}
        assert (await victim).state is TaskState.KILLED
        assert listed(cluster, framework.id).pending == 0
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(151))


async def test_a_silent_stream_is_replaced_and_its_requests_restored(cluster):
    start(cluster, "heartbeat = 0.2")
    async with (
        proxied(cluster) as (proxy, connection),
        Framework("quiet", connection=connection) as framework,
    ):
        framework.request("before", SMALL, 1)
        void = await next_event(framework, Offer)
        proxy.stall("up", "down")
        framework.request("during", SMALL, 1)
        assert (await next_event(framework, Rescind)).offer is void
        offered = set()
        while len(offered) < 2:
            offered.add((await next_event(framework, Offer)).request_id)
        assert offered == {"before", "during"}


async def test_heartbeats_keep_an_idle_stream_open(cluster):
    cluster.start_master("heartbeat = 1")
    async with (
        proxied(cluster) as (proxy, connection),
        Framework("idle", connection=connection) as idle,
        proxied(cluster) as (mute_proxy, mute_connection),
        Framework("mute", connection=mute_connection),
    ):
        # The master gives up on the later of the two streams, which shows that its time is up.
        idle_before, mute_before = proxy.connections, mute_proxy.connections
        mute_proxy.stall("up")
        await until(lambda: mute_proxy.connections > mute_before)
        assert (proxy.connections, listed(cluster, idle.id).state) == (idle_before, "active")


async def stall_an_accept(proxy, framework, cluster, tmp_path):
    """Return a task whose Accept is held up in the proxy."""
    await framework.launch(wait_for_file(tmp_path / "go"), WHOLE_AGENT).started()
    task = framework.launch(mark(tmp_path / "ran", "once"), WHOLE_AGENT)
    await until(lambda: listed(cluster, framework.id).pending == 1)
    proxy.stall("up")
    (tmp_path / "go").touch()
    await until(lambda: task.status.state is TaskState.STAGING)
    return task


async def test_an_accept_that_never_arrived_is_made_again(behind_proxy, running_cluster, tmp_path):
    proxy, framework = behind_proxy
    task = await stall_an_accept(proxy, framework, running_cluster, tmp_path)
    proxy.cut()
    assert (await task).state is TaskState.FINISHED
    assert (tmp_path / "ran").read_text() == "once\n"


async def test_an_accept_whose_answer_was_lost_is_not(behind_proxy, running_cluster, tmp_path):
    proxy, framework = behind_proxy
    task = await stall_an_accept(proxy, framework, running_cluster, tmp_path)
    proxy.flow()
    proxy.stall("down")
    await until((tmp_path / "ran").exists)
    proxy.cut()
    assert (await task).state is TaskState.FINISHED
    assert (await framework.launch(["true"], WHOLE_AGENT)).state is TaskState.FINISHED
    assert (tmp_path / "ran").read_text() == "once\n"


async def test_a_task_whose_offer_expired_waits_for_another(cluster, tmp_path):
    start(cluster, "offer_timeout = 1")
    async with (
        proxied(cluster) as (proxy, connection),
        Framework("slow", connection=connection) as framework,
    ):
        task = await stall_an_accept(proxy, framework, cluster, tmp_path)
        async with Framework("rival", connection=cluster.connection) as rival:
            await rival.launch(["true"], WHOLE_AGENT)  # It can run only once the offer expires.
        proxy.flow()
        assert (await task).state is TaskState.FINISHED
        assert listed(cluster, framework.id).pending == 0
    assert (tmp_path / "ran").read_text() == "once\n"


async def test_an_old_outcome_is_not_taken_for_a_new_task_of_its_id(behind_proxy):
    proxy, framework = behind_proxy
    framework.request("old", SMALL, 1)
    framework.request("new", SMALL, 1)
    offers = [await next_event(framework, Offer) for _ in range(2)]
    [old] = framework.accept(offers[0], [TaskSpec(["false"], id="t")])
    await next_outcome(framework)
    proxy.stall("up")  # Both the acknowledgement and the next Accept are lost.
    await old
    [new] = framework.accept(offers[1], [TaskSpec(["true"], id="t")])
    proxy.cut()
    update = await next_event(framework, Update)
    assert (update.task, update.status.reason) == (new, "unknown_task")


async def test_a_lost_acknowledgement_repeats_no_outcome(behind_proxy):
    proxy, framework = behind_proxy
    framework.request("two", SMALL, 1)
    [first] = framework.accept(await next_event(framework, Offer), [TaskSpec(["true"])])
    proxy_connections = proxy.connections
    assert (await next_outcome(framework)).task is first
    proxy.stall("up")
    await first
    proxy.cut()
    await until(lambda: proxy.connections > proxy_connections)
    framework.request("two", SMALL, 2)
    assert isinstance(await anext(framework), Offer)
    assert not framework.tasks


async def test_suppression_kills_and_teardown_outlive_a_lost_message(running_cluster):
    async with (
        proxied(running_cluster) as (proxy, connection),
        Framework("classic", classic=True, connection=connection) as framework,
    ):
        offer = await next_event(framework, Offer)
        killed, other = framework.accept(offer, [TaskSpec(FOREVER, SMALL)] * 2)
        await other.started()
        proxy.stall("up")
        framework.suppress()
        killed.kill()
        proxy.cut()
        assert (await killed).state is TaskState.KILLED
        assert listed(running_cluster, framework.id).state == "suppressed"
        proxy.cut()
    await until(lambda: not tasks_on_agents(running_cluster))
