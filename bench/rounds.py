"""The core's round, from the call to `settle` until it returns its offers. The gate is on."""

import time
from collections.abc import Collection, Iterator
from random import Random

from bench.harness import Sample
from offerd.core import events
from offerd.core.allocator import Allocator
from offerd.core.books.parties import Offer
from offerd.core.books.records import AgentInfo, FrameworkInfo
from offerd.core.command import Command
from offerd.core.effects import SendOffers
from offerd.core.gate.load import Summary
from offerd.core.handlers.offers import MAX_REFUSE_MS
from offerd.core.resources import parse_resources
from offerd.core.settings import Settings

HOST = parse_resources("cpus:24;mem:4096;disk:4096;ports:[31000-32000]")
FRAGMENTS = ",".join(f"{port}-{port}" for port in range(31001, 31033, 2))
IN_USE = parse_resources(f"cpus:16;mem:2048;disk:1024;ports:[{FRAGMENTS}]")
ROUNDS_PER_REPORT = 5


class Cluster:
    """Like agents, each with a little outside load of its own, and frameworks in one role."""

    def __init__(self, agents: int, frameworks: int) -> None:
        self.core = Allocator(Settings(), Random(0))
        self.now_ms = 0
        self.agents = [f"agent-{number}" for number in range(agents)]
        self.frameworks = [f"framework-{number}" for number in range(frameworks)]
        for name in self.agents:
            self.send(events.AgentRegistered(AgentInfo(name, name, HOST)))
        for name in self.frameworks:
            self.send(events.FrameworkSubscribed(FrameworkInfo(name, name)))
        self.report_load()

    def send(self, event: events.Event) -> None:
        self.core.handle(event, self.now_ms)

    def report_load(self) -> None:
        random = Random(0)
        for name in self.agents:
            cpus, mem = random.uniform(0, 2), random.uniform(100, 400)
            load = {"cpus": Summary(24, cpus, cpus / 4, cpus), "mem": Summary(4096, mem, 20, mem)}
            self.send(events.LoadReported(name, load))

    def time_round(self) -> tuple[list[Offer], float]:
        """Move on a tick, and return the round's offers and its CPU seconds."""
        self.now_ms += self.core.state.settings.tick_ms
        start = time.process_time()
        effects = self.core.settle(self.now_ms)
        seconds = time.process_time() - start
        rounds = (effect.offers for effect in effects if isinstance(effect, SendOffers))
        return [offer for offers in rounds for offer in offers], seconds


def declined_offers(agents: int, frameworks: int, timed: Collection[int]) -> Iterator[Sample]:
    """Mesos's decline benchmark: every agent is partly in use, and every offer refused for good."""
    cluster = Cluster(agents, frameworks)
    for offer in cluster.time_round()[0]:
        task = events.TaskSpec(offer.id, Command(("true",)), IN_USE)
        cluster.send(events.Accepted(offer.seat.framework.info.id, [offer.id], [task]))
    cluster.core.settle(cluster.now_ms)
    for number in range(1, max(timed) + 1):
        offers, seconds = cluster.time_round()
        _expect(len(offers), agents, f"offers in round {number}")
        if number in timed:
            yield f"round {number}", seconds
        for offer in offers:
            cluster.send(events.Declined(offer.seat.framework.info.id, [offer.id], MAX_REFUSE_MS))
        if number % ROUNDS_PER_REPORT == 0:
            cluster.report_load()


def declared_requests(agents: int, frameworks: int, tasks: int, shapes: int) -> Iterator[Sample]:
    """Each framework asks for an equal part of the tasks, on an empty cluster."""
    cluster = Cluster(agents, frameworks)
    for number, name in enumerate(cluster.frameworks):
        mem_steps, cpu_steps = divmod(number % shapes, 5)
        shape = parse_resources(f"cpus:{1 + cpu_steps};mem:{128 + 64 * mem_steps}")
        cluster.send(events.RequestSet(name, "tasks", shape, tasks // frameworks))
    offers, seconds = cluster.time_round()
    _expect(sum(offer.task_count for offer in offers), tasks, "tasks placed")
    yield f"{shapes} shape{'s' * (shapes > 1)}", seconds


def _expect(made: int, wanted: int, what: str) -> None:
    if made != wanted:
        raise RuntimeError(f"the benchmark is void: {made:,} {what}, not {wanted:,}")
