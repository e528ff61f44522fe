"""Revocable offers, and what firm work does to them."""

from offerd.core.effects import Kill, Launch
from offerd.core.events import LoadReported
from offerd.core.gate.load import History, Summary
from offerd.core.rules import Rules
from offerd.core.status import TaskState
from tests.core.harness import Harness

REVOCABLE = Rules(revocable=True)


def report(cluster, agent, mean, deviation=0, peak=0, **by_job):
    """Report the CPUs of a host on which each task of a job uses so much."""
    parts = {task.id: used for job, used in by_job.items() for task in cluster.running(job)}
    capacity = cluster.state.agents.by_id[agent].info.resources.quantities["cpus"] / 1000
    now = Summary(capacity, 0, 0, 0)
    past = History(mean, deviation, max(peak, mean), mean, parts)
    cluster.send(LoadReported(agent, {"cpus": now}, histories={"cpus": past}))


def test_failure_15_victims_do_not_refill_the_room_cleared_for_another():
    cluster = Harness()
    cluster.agent("a", "cpus:8")
    cluster.job("loans", "cpus:2", count=100, rules=REVOCABLE)
    victims = cluster.running("loans")
    assert len(victims) == 4
    cluster.drain(Launch)
    cluster.job("firm", "cpus:8", user="other")
    for victim in victims:
        assert not cluster.drain(Launch)
        cluster.advance(1)
        cluster.finish(victim, state=TaskState.KILLED)
    assert [each.task.job_id for each in cluster.drain(Launch)] == ["firm"]
    assert len(cluster.drain(Kill)) == 4
    cluster.finish(*cluster.running("firm"))
    assert {each.env["OFFERD_ATTEMPT"] for each in cluster.drain(Launch)} == {"2"}


def test_what_a_warm_task_booked_and_does_not_use_is_lent():
    cluster = Harness(gate={"warm_up": 10})
    cluster.agent("a", "cpus:10")
    cluster.job("firm", "cpus:10")
    cluster.job("loans", "cpus:1", count=100, rules=REVOCABLE)
    report(cluster, "a", mean=2, firm=2)
    assert not cluster.running("loans")
    cluster.advance(10)
    report(cluster, "a", mean=2, firm=2)
    assert len(cluster.running("loans")) == 7


def test_failure_13_a_host_that_bursts_lends_no_cpu():
    cluster = Harness()
    cluster.agent("a", "cpus:8")
    report(cluster, "a", mean=2.3, deviation=1.31, peak=8)
    cluster.job("loans", "cpus:0.1", rules=REVOCABLE)
    assert not cluster.running()


def test_a_role_that_borrows_fills_idle_gpus_and_gives_them_back():
    children = {"limit": "gpus:2", "borrow": True}
    cluster = Harness(role=[{"name": "lab", "children": children}])
    cluster.agent("a", "cpus:64;gpus:8")
    cluster.job("friday", "cpus:1;gpus:1", count=20, role="lab/ann")
    assert sum(task.revocable for task in cluster.running()) == 6
    cluster.job("monday", "cpus:1;gpus:1", count=20, user="bo", role="lab/bo")
    for expected in (2, 4):
        cluster.finish(*(t for t in cluster.running() if t.evicted), state=TaskState.KILLED)
        assert len(cluster.running("monday")) == expected
        cluster.advance(30)
    assert not any(task.evicted for task in cluster.running())
