"""Two classic batch schedulers, on a machine that is only a count of processors."""

from bisect import insort
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from offerd.sim.workload import Batch


@dataclass(frozen=True, slots=True)
class Start:
    job: Batch
    start_ms: int

    @property
    def end_ms(self) -> int:
        return self.start_ms + self.job.duration_ms

    @property
    def deadline_ms(self) -> int:
        return self.start_ms + self.job.rules.time_limit_ms


@dataclass(slots=True)
class Machine:
    free: int
    now_ms: int = 0
    queue: deque[Batch] = field(default_factory=deque)  # The oldest first.
    running: list[Start] = field(default_factory=list)  # The first to end first.
    starts: list[Start] = field(default_factory=list)

    def start(self, job: Batch) -> None:
        self.free -= job.count
        self.starts.append(Start(job, self.now_ms))
        insort(self.running, self.starts[-1], key=attrgetter("end_ms"))


def first_come_first_served(machine: Machine) -> None:
    while machine.queue and machine.queue[0].count <= machine.free:
        machine.start(machine.queue.popleft())


def easy_backfill(machine: Machine) -> None:
    """A later job may go first if, by the time limits, that cannot delay the oldest."""
    first_come_first_served(machine)
    if not machine.queue or not machine.free:
        return
    shadow_ms, spare = _reservation(machine, machine.queue[0])
    left: deque[Batch] = deque()
    for job in machine.queue:
        in_time = machine.now_ms + job.rules.time_limit_ms <= shadow_ms
        if job.count <= machine.free and (in_time or job.count <= spare):
            spare -= 0 if in_time else job.count
            machine.start(job)
        else:
            left.append(job)
    machine.queue = left


def _reservation(machine: Machine, job: Batch) -> tuple[int, int]:
    """When the job can start at the latest, and how many processors will then be left over."""
    spare, shadow_ms = machine.free - job.count, machine.now_ms
    for each in sorted(machine.running, key=attrgetter("deadline_ms")):
        if spare >= 0 and each.deadline_ms > shadow_ms:
            break
        spare, shadow_ms = spare + each.job.count, each.deadline_ms
    return shadow_ms, spare


def schedule(
    jobs: Sequence[Batch], processors: int, policy: Callable[[Machine], None]
) -> list[Start]:
    """As in the simulator, at each instant jobs end, then arrive, and then the policy runs."""
    machine, arrivals = Machine(processors), deque(sorted(jobs, key=attrgetter("arrival_ms")))
    while arrivals or machine.running:
        times = [each.end_ms for each in machine.running[:1]]
        machine.now_ms = min([arrivals[0].arrival_ms, *times] if arrivals else times)
        while machine.running and machine.running[0].end_ms <= machine.now_ms:
            machine.free += machine.running.pop(0).job.count
        while arrivals and arrivals[0].arrival_ms <= machine.now_ms:
            machine.queue.append(arrivals.popleft())
        policy(machine)
    return machine.starts
