"""Masters that restart and streams that break: nothing is lost, and nothing runs twice."""

import asyncio
import signal

import pytest

from offerd import Framework, Offer, TaskSpec, TaskState, Update
from tests.sdk.support import (
    FOREVER,
    SMALL,
    listed,
    mark,
    next_event,
    next_outcome,
    proxied,
    stall_an_accept,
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


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
async def test_a_master_restart_in_mid_launch(running_cluster, tmp_path, stop):
    cluster = running_cluster
    async with Framework("steady", connection=cluster.connection) as framework:
        survivor = framework.launch(wait_for_file(tmp_path / "go"), SMALL)
        victim = framework.launch(FOREVER, SMALL)
        await victim.started()
        tasks = [framework.launch(mark(tmp_path / "ran", n), "cpus:0.5") for n in range(80)]
        await tasks[10]
        cluster.master.send_signal(stop)
        await until(lambda: not framework.connected and cluster.master.poll() is not None)

        victim.kill()
        tasks.append(framework.launch(mark(tmp_path / "ran", 80), "cpus:0.25"))
        await asyncio.to_thread(cluster.start_master)
        (tmp_path / "go").touch()
        statuses = await asyncio.gather(survivor, *tasks)
        assert {status.state for status in statuses} == {TaskState.FINISHED}
        assert (await victim).state is TaskState.KILLED
        assert listed(cluster, framework.id).pending == 0
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(81))


async def test_an_accept_that_never_arrived_is_made_again(behind_proxy, running_cluster, tmp_path):
    proxy, framework = behind_proxy
    task = await stall_an_accept(proxy, framework, running_cluster, tmp_path, WHOLE_AGENT)
    proxy.cut()
    assert (await task).state is TaskState.FINISHED
    assert (tmp_path / "ran").read_text() == "once\n"


async def test_an_accept_whose_answer_was_lost_is_not(behind_proxy, running_cluster, tmp_path):
    proxy, framework = behind_proxy
    task = await stall_an_accept(proxy, framework, running_cluster, tmp_path, WHOLE_AGENT)
    proxy.flow()
    proxy.stall("down")
    await until((tmp_path / "ran").exists)
    proxy.cut()
    assert (await task).state is TaskState.FINISHED
    assert (await framework.launch(["true"], WHOLE_AGENT)).state is TaskState.FINISHED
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
