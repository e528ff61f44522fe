"""Silent streams and expired offers, under a master that has little patience with either."""

import re
from urllib.request import urlopen

import pytest

from offerd import Framework, Offer, Rescind, TaskState
from tests.sdk.support import SMALL, listed, mark, next_event, proxied, stall_an_accept, until

WHOLE_AGENT = "cpus:4"  # Of the larger one.


@pytest.fixture(scope="module")
def hasty(module_cluster):
    module_cluster.start_master("heartbeat = 1\noffer_timeout = 1")
    module_cluster.start_agent("a1", "cpus:4;mem:1024")
    module_cluster.start_agent("a2", "cpus:1;mem:1024")
    return module_cluster


def expired_offers(cluster):
    with urlopen(f"{cluster.connection.http}/metrics") as page:
        counts = re.findall(rb'offers_total{outcome="expired"} (\S+)', page.read())
    return sum(map(float, counts))


async def test_a_silent_stream_is_replaced_and_its_requests_restored(hasty):
    async with (
        proxied(hasty) as (proxy, connection),
        Framework("quiet", connection=connection) as framework,
    ):
        framework.request("before", SMALL, 1)
        void = await next_event(framework, Offer)
        proxy.stall("up", "down")
        connections = proxy.connections
        framework.request("during", SMALL, 1)
        assert (await next_event(framework, Rescind)).offer is void
        await until(lambda: proxy.connections > connections)
        offered = set()
        while len(offered) < 2:
            offered.add((await next_event(framework, Offer)).request_id)
        assert offered == {"before", "during"}


async def test_heartbeats_keep_an_idle_stream_open(hasty):
    async with (
        proxied(hasty) as (proxy, connection),
        Framework("idle", connection=connection) as idle,
        proxied(hasty) as (mute_proxy, mute_connection),
        Framework("mute", connection=mute_connection),
    ):
        # The master gives up on the later of the two streams, which shows that its time is up.
        idle_before, mute_before = proxy.connections, mute_proxy.connections
        mute_proxy.stall("up")
        await until(lambda: mute_proxy.connections > mute_before)
        assert (proxy.connections, listed(hasty, idle.id).state) == (idle_before, "active")


async def test_a_task_whose_offer_expired_waits_for_another(hasty, tmp_path):
    async with (
        proxied(hasty) as (proxy, connection),
        Framework("slow", connection=connection) as framework,
    ):
        task = await stall_an_accept(proxy, framework, hasty, tmp_path, WHOLE_AGENT)
        async with Framework("rival", connection=hasty.connection) as rival:
            await rival.launch(["true"], WHOLE_AGENT)  # It can run only once the offer expires.
        proxy.flow()
        assert (await task).state is TaskState.FINISHED
        assert listed(hasty, framework.id).pending == 0
    assert (tmp_path / "ran").read_text() == "once\n"


async def test_a_gang_whose_offers_went_stale_is_queued_again(hasty, tmp_path):
    async with (
        proxied(hasty) as (proxy, connection),
        Framework("slow", connection=connection) as framework,
    ):
        proxy.stall("down")
        before, commands = expired_offers(hasty), [mark(tmp_path / "ran", n) for n in "01"]
        gang = framework.launch_gang(commands, SMALL, max_per={"host": 1})
        await until(lambda: expired_offers(hasty) > before)
        proxy.flow()
        assert {status.state for status in await gang} == {TaskState.FINISHED}
    assert sorted((tmp_path / "ran").read_text().split()) == ["0", "1"]
