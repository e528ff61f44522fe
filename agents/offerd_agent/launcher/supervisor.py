"""The life of each task's process tree, from its start until the last of it is gone."""

import math
import os
import resource
import selectors
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from offerd_agent.launcher.lease import Lease, clock_ms
from offerd_agent.launcher.processes import Process, Table, look, send_signal
from offerd_agent.launcher.protocol import Message
from offerd_agent.launcher.pump import Pump
from offerd_agent.launcher.spawn import StartedBefore, StartFailed, spawn

_KEPT = ("request", "leased", "gpus")  # Of an order, for the agent that comes next.


class Task:
    def __init__(self, order: Message, pid: int, start_time: int, pumps: list[Pump]) -> None:
        self.id: str = order["id"]
        self.pid = pid
        self.start_time = start_time
        self.pumps = pumps
        self.began = time.monotonic()
        self.kill_signal = signal.Signals[order["signal"]]
        self.grace_seconds: float = order["grace_seconds"]
        self.members = {pid: start_time}  # As last seen. They stay ours if they lose their parent.
        self.reaped_cpu_seconds = 0.0
        self.has_group = True
        self.kill_requested = False
        self.eviction: str | None = None
        self.lease_expired = False
        self.sigkill_at = math.inf
        self.returncode: int | None = None

    def family(self, table: Table) -> list[Process]:
        family = table.family(table.verified(self.members))
        self.members = {process.pid: process.start_time for process in family}
        return family

    def signal(self, table: Table, number: int) -> bool:
        """Signal each process once. Return whether there was any."""
        family = self.family(table)
        if self.returncode is not None and table.get(self.pid):
            self.has_group = False  # The id is a stranger's now.
        # The id of a group that has been empty may be given out again.
        self.has_group = self.has_group and send_signal(-self.pid, number)
        strays = [each.pid for each in family if not self.has_group or each.group != self.pid]
        reached = [send_signal(pid, number) for pid in strays]
        return self.has_group or any(reached)

    def outcome(self) -> Message:
        if self.lease_expired:
            return {"lease_expired": True}
        cause = {} if self.eviction is None else {"eviction": self.eviction}
        return {"returncode": self.returncode, "killed": self.kill_requested} | cause


class Supervisor:
    def __init__(self, report: Callable[[Message], None], selector: selectors.BaseSelector) -> None:
        self._report = report
        self._selector = selector
        self._tasks: dict[str, Task] = {}
        self._ending: dict[str, Task] = {}
        self._leased: dict[str, Task] = {}
        self._lease = Lease()
        self._owners: dict[int, Task] = {}  # Of our children: main processes, and orphans.
        self._unowned: dict[int, int] = {}  # Start times of orphans that could be anyone's.

    @property
    def idle(self) -> bool:
        return not self._tasks

    @property
    def has_deadlines(self) -> bool:
        return bool(self._ending or self._leased)

    def is_dying(self, launch_id: str) -> bool:
        return launch_id in self._ending

    def start(self, order: Message) -> None:
        ended = {"kind": "ended", "id": order["id"]}
        if order["leased"] and self._lease.is_over(clock_ms()):
            self._report(ended | {"lease_expired": True})
            return
        try:
            pid, pumps = spawn(order, self._selector)
        except StartedBefore:
            self._report(ended | {"lost": True})
        except StartFailed as failure:
            self._report(ended | {"error": str(failure), "exit_code": failure.exit_code})
        else:
            process = look().get(pid)
            task = Task(order, pid, process.start_time if process else 0, pumps)
            self._tasks[task.id] = self._owners[pid] = task
            if order["leased"]:
                self._leased[task.id] = task
            started = {"kind": "started", "id": task.id, "pid": pid, "start_time": task.start_time}
            self._report(started | {key: order[key] for key in _KEPT if key in order})

    def renew(self, lease: Lease) -> None:
        self._enforce_lease()  # One that ran out during a suspend stays run out.
        self._lease = lease

    def kill(
        self, launch_id: str, most_grace_seconds: float | None, eviction: str | None = None
    ) -> None:
        self.reap()  # A kill that comes too late is not the cause.
        if task := self._tasks.get(launch_id):
            if launch_id not in self._ending:
                task.eviction = eviction
            grace_seconds = task.grace_seconds
            if most_grace_seconds is not None:
                grace_seconds = min(grace_seconds, most_grace_seconds)
            self._stop(task, time.monotonic() + grace_seconds, self._look())

    def kill_all(self, longest_grace_seconds: float) -> None:
        for launch_id in self._tasks:
            self.kill(launch_id, longest_grace_seconds)

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                self._on_exit(*reaped)

    def settle(self) -> None:
        """Kill what has had its time, and report the tasks of which nothing is left."""
        self._enforce_lease()
        now = time.monotonic()
        due = [t for t in self._ending.values() if t.returncode is not None or t.sigkill_at <= now]
        if not due:
            return
        table = self._look()
        for task in due:
            alive = task.signal(table, signal.SIGKILL if task.sigkill_at <= now else 0)
            if not alive and task.returncode is not None:
                del self._tasks[task.id], self._ending[task.id]
                self._leased.pop(task.id, None)
                for pump in task.pumps:
                    pump.finish()
                self._report({"kind": "ended", "id": task.id} | task.outcome())
        if self._unowned:
            self._kill_unowned(table)

    def measure(self) -> Message:
        """Nothing is reaped meanwhile, so each process's time is counted exactly once."""
        table, now = self._look(), time.monotonic()
        total = sum(process.cpu_seconds for process in table.family(self._unowned))
        tasks = {}
        for task in self._tasks.values():
            family = task.family(table)
            cpu_seconds = sum(process.cpu_seconds for process in family)
            mem_bytes = sum(table.mem_bytes(process.pid) for process in family)
            tasks[task.id] = (now - task.began, cpu_seconds + task.reaped_cpu_seconds, mem_bytes)
            total += cpu_seconds
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN):
            total += _cpu_seconds(resource.getrusage(who))
        return {"kind": "measured", "cpu_seconds": total, "tasks": tasks}

    def _enforce_lease(self) -> None:
        lease, now_ms = self._lease, clock_ms()
        if not self._leased or now_ms < lease.signal_ms(grace_seconds=lease.length_ms / 1000):
            return
        self.reap()  # A task that has ended by itself keeps its outcome.
        sigkill_at = time.monotonic() + (lease.sigkill_ms - now_ms) / 1000
        table = self._look()
        for task in self._leased.values():
            if now_ms >= lease.signal_ms(task.grace_seconds):
                task.lease_expired |= task.id not in self._ending
                self._stop(task, sigkill_at, table)

    def _stop(self, task: Task, sigkill_at: float, table: Table) -> None:
        task.sigkill_at = min(task.sigkill_at, sigkill_at)
        if task.id not in self._ending:
            self._ending[task.id] = task
            task.kill_requested = True
            task.signal(table, task.kill_signal)
            task.signal(table, signal.SIGCONT)  # A stopped process cannot clean up.

    def _on_exit(self, pid: int, wait_status: int, usage: resource.struct_rusage) -> None:
        self._unowned.pop(pid, None)
        task = self._owners.pop(pid, None)
        if task is None:
            return
        task.reaped_cpu_seconds += _cpu_seconds(usage)
        task.members.pop(pid, None)
        if pid == task.pid:
            task.returncode = os.waitstatus_to_exitcode(wait_status)
            self._ending[task.id] = task
            if not task.kill_requested:  # Otherwise the others keep the rest of their grace.
                task.sigkill_at = 0

    def _look(self) -> Table:
        """Take a fresh view, and give each new orphan to the task that it came from."""
        table = look()
        for pid in table.children(os.getpid()):
            if pid in self._owners or not (orphan := table.get(pid)):
                continue
            if task := self._owner_of(orphan, table):
                self._owners[pid] = task
                task.members[pid] = orphan.start_time
                self._unowned.pop(pid, None)
            else:
                self._unowned[pid] = orphan.start_time
        return table

    def _owner_of(self, orphan: Process, table: Table) -> Task | None:
        for task in self._tasks.values():
            if task.pid == orphan.session or task.members.get(orphan.pid) == orphan.start_time:
                return task
        return self._tasks.get(table.launch_id(orphan.pid))

    def _kill_unowned(self, table: Table) -> None:
        """An orphan that is older than every live task came from one that has ended."""
        oldest = min((task.start_time for task in self._tasks.values()), default=math.inf)
        left_over = [pid for pid, start_time in self._unowned.items() if start_time < oldest]
        for process in table.family(left_over):
            send_signal(process.pid, signal.SIGKILL)


def kill_leftovers(launches: list[Message], same_boot: bool) -> None:
    """Kill what a dead launcher's tasks left, as far as it can be told from other processes."""
    if not launches or not same_boot:
        return
    table = look()
    started = [launch for launch in launches if launch["kind"] == "started"]
    leaders = table.verified({launch["pid"]: launch["start_time"] for launch in started})
    launch_ids = {launch["id"] for launch in launches}
    marked = [pid for pid in table.pids() if table.launch_id(pid) in launch_ids]
    family = [process.pid for process in table.family(leaders + marked)]
    for pid in [-leader for leader in leaders] + family:
        send_signal(pid, signal.SIGKILL)


def _cpu_seconds(usage: resource.struct_rusage) -> float:
    return usage.ru_utime + usage.ru_stime
