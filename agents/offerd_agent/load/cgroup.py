"""The limits that the agent's own cgroups put on it, in v1 and v2. Nothing here writes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from offerd_agent.launcher.cgroup import HELD_MEMORY
from offerd_agent.load.source import MIB


@dataclass(frozen=True, slots=True)
class Limit:
    capacity: float  # Cores, or MiB.
    read: Callable[[], float]  # CPU seconds so far, or MiB in use.


def cpu_limits(proc: Path) -> Iterator[Limit]:
    for group in lineage(proc, ""):
        with suppress(OSError, ValueError):  # No limit: the file is absent, or says "max".
            quota, period = map(int, (group / "cpu.max").read_text().split())
            yield Limit(quota / period, partial(_cpu_seconds_v2, group))
    # In v1 one controller limits and another counts, and they may be mounted apart.
    for group, counter in zip(lineage(proc, "cpu"), lineage(proc, "cpuacct"), strict=False):
        with suppress(OSError):
            quota = _number(group / "cpu.cfs_quota_us")
            if quota > 0:
                cpus = quota / _number(group / "cpu.cfs_period_us")
                yield Limit(cpus, partial(_cpu_seconds_v1, counter))


def mem_limits(proc: Path) -> Iterator[Limit]:
    versions = (("", "memory.max", ""), ("memory", "memory.limit_in_bytes", "total_"))
    for controller, file_name, prefix in versions:
        for group in lineage(proc, controller):
            with suppress(OSError, ValueError):
                yield Limit(_number(group / file_name) / MIB, partial(_mem_mib, group, prefix))


def _cpu_seconds_v2(group: Path) -> float:
    return _statistics(group / "cpu.stat")["usage_usec"] / 1e6


def _cpu_seconds_v1(group: Path) -> float:
    return _number(group / "cpuacct.usage") / 1e9


def _mem_mib(group: Path, prefix: str) -> float:
    statistics = _statistics(group / "memory.stat")
    return sum(statistics[prefix + name] for name in HELD_MEMORY) / MIB


def lineage(proc: Path, controller: str) -> list[Path]:
    """The directory of this process's cgroup, then those of its ancestors. "" stands for v2."""
    with suppress(FileNotFoundError):  # Only Linux has these files.
        for line in (proc / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                for root, mount_point in _mounts(proc, controller):
                    if PurePosixPath(path).is_relative_to(root):
                        inside = PurePosixPath(path).relative_to(root)
                        return [mount_point / each for each in (inside, *inside.parents)]
    return []


def _mounts(proc: Path, controller: str) -> Iterator[tuple[str, Path]]:
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        kind, options = filesystem[0], filesystem[-1].split(",")
        if (kind == "cgroup" and controller in options) or (kind == "cgroup2" and not controller):
            yield mount[3], Path(mount[4])


def _number(path: Path) -> int:
    return int(path.read_text())


def _statistics(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
