"""What the host has, and how much of it is in use. A tighter cgroup takes the host's place."""

import os
import sys
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path

import psutil

from offerd_agent.load.cgroup import Limit, cpu_limits, mem_limits
from offerd_agent.load.source import MIB, Load, Reading

# Not `steal`: it grows with our own tasks' demand, and no process here is behind it.
_BUSY = ("user", "nice", "system", "irq", "softirq")


@dataclass(frozen=True, slots=True)
class Host:
    cpus: Limit
    mem: Limit

    @property
    def capacity(self) -> Load:
        return Load(self.cpus.capacity, self.mem.capacity)

    def read(self) -> Reading:
        return Reading(self.cpus.read(), self.mem.read())


def find_host(proc: Path = Path("/proc/self")) -> Host:
    cores = _usable_cores()
    cpus = [Limit(len(cores), partial(_busy_seconds, cores)), *cpu_limits(proc)]
    mem = [Limit(psutil.virtual_memory().total / MIB, _used_mib), *mem_limits(proc)]
    return Host(min(cpus, key=attrgetter("capacity")), min(mem, key=attrgetter("capacity")))


def _usable_cores() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _busy_seconds(cores: set[int]) -> float:
    each = psutil.cpu_times(percpu=True)
    if len(cores) < len(each):
        each = [times for core, times in enumerate(each) if core in cores]
    return float(sum(getattr(times, state, 0) for times in each for state in _BUSY))


def _used_mib() -> float:
    memory = psutil.virtual_memory()
    return float(memory.total - memory.available) / MIB
