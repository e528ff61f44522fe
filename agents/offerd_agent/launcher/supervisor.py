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
from offerd_agent.launcher.processes import Process, Table, cpu_seconds_in, look, send_signal
from offerd_agent.launcher.protocol import Message
from offerd_agent.launcher.request import Request
from offerd_agent.launcher.spawn import StartedBefore, StartFailed, spawn
from offerd_agent.launcher.task import Task
from offerd_agent.launcher.trees import Trees

_KEPT = ("request", "leased", "gpus", "executor")  # Of an order, for the agent that comes next.
_WATCH_SECONDS = 0.5
_WATCH_SHARE = 0.05  # Of a core. With very many tasks the watch slows down instead.
_HURRY_SECONDS = 5  # After SIGKILL. A task that outlasts this waits for something else.


class Supervisor:
    def __init__(
        self, report: Callable[[Message], None], selector: selectors.BaseSelector, trees: Trees
    ) -> None:
        self._trees = trees
        self._watch_at = 0.0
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
        return bool(self._ending or self._leased) or self._trees.has_lingering

    @property
    def seconds_until_watch(self) -> float:
        return max(0.0, self._watch_at - time.monotonic())

    def is_dying(self, launch_id: str) -> bool:
        return launch_id in self._ending

    def start(self, order: Message) -> None:
        ended = {"kind": "ended", "id": order["id"]}
        if order["leased"] and self._lease.is_over(clock_ms()):
            self._report(ended | {"lease_expired": True})
            return
        try:
            task = self._spawn(order)
        except StartedBefore:
            self._report(ended | {"lost": True})
        except StartFailed as failure:
            self._report(ended | {"error": str(failure), "exit_code": failure.exit_code})
        else:
            if task.request.revocable:
                task.set_idle(look(), True)
            if not self._tasks:
                self._watch_at = task.began + _WATCH_SECONDS
            self._tasks[task.id] = self._owners[task.pid] = task
            if order["leased"]:
                self._leased[task.id] = task
            kept = {key: order[key] for key in _KEPT if key in order}
            process = {"pid": task.pid, "start_time": task.start_time}
            self._report({"kind": "started", "id": task.id} | process | kept)

    def renew(self, lease: Lease) -> None:
        self._enforce_lease()  # One that ran out during a suspend stays run out.
        self._lease = lease

    def kill(self, launch_id: str, most_grace_seconds: float | None, cause: Message) -> None:
        self.reap()  # A kill that comes too late is not the cause.
        if task := self._tasks.get(launch_id):
            grace_seconds = task.grace_seconds
            if most_grace_seconds is not None:
                grace_seconds = min(grace_seconds, most_grace_seconds)
            self._stop(task, time.monotonic() + grace_seconds, self._look(), cause)

    def resize(self, launch_id: str, request: Request) -> None:
        if task := self._tasks.get(launch_id):
            task.resize(request)

    def kill_all(self, longest_grace_seconds: float) -> None:
        for launch_id in self._tasks:
            self.kill(launch_id, longest_grace_seconds, {})

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                self._on_exit(*reaped)

    def settle(self) -> None:
        """Kill what has had its time, and report the tasks of which nothing is left."""
        self._enforce_lease()
        if self._tasks and time.monotonic() >= self._watch_at:
            self.measure()
        now = time.monotonic()
        due = [t for t in self._ending.values() if t.returncode is not None or t.sigkill_at <= now]
        if due:
            table = self._look()
            for task in due:
                alive = task.signal(table, signal.SIGKILL if task.sigkill_at <= now else 0)
                if not alive and task.returncode is not None:
                    self._finish(task)
            if self._unowned:
                self._kill_unowned(table)
        stopped = (t for t in self._ending.values() if t.request.revocable and t.kill_requested)
        self._trees.lift(any(now < task.sigkill_at + _HURRY_SECONDS for task in stopped))
        self._trees.remove_lingering()

    def measure(self) -> Message:
        """Also stop each task that is out of memory.

        Nothing is reaped meanwhile, so each process's time is counted exactly once.
        """
        cost_before, table = time.process_time(), self._look()
        total = sum(process.cpu_seconds for process in table.family(self._unowned))
        tasks = {}
        for task in self._tasks.values():
            family = task.family(table)
            total += sum(process.cpu_seconds for process in family)
            tasks[task.id] = _, _, mem_bytes = task.sample(table, family)
            if cause := task.memory_trouble(mem_bytes):
                self._stop(task, time.monotonic(), table, cause)
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN):
            total += cpu_seconds_in(resource.getrusage(who))
        cost = time.process_time() - cost_before
        self._watch_at = time.monotonic() + max(_WATCH_SECONDS, cost / _WATCH_SHARE)
        return {"kind": "measured", "cpu_seconds": total, "tasks": tasks}

    def _spawn(self, order: Message) -> Task:
        began = time.monotonic()
        try:
            cgroup = self._trees.add(order)
        except OSError as error:
            where = f"{error.filename}: {error.strerror}"
            raise StartFailed(f"cannot make the task's cgroup: {where}") from None
        try:
            return Task(order, began, *spawn(order, cgroup, self._selector), cgroup)
        except (StartedBefore, StartFailed):
            if cgroup:
                self._trees.remove(cgroup)
            raise

    def _finish(self, task: Task) -> None:
        del self._tasks[task.id], self._ending[task.id]
        self._leased.pop(task.id, None)
        for pump in task.pumps:
            pump.finish()
        outcome = task.outcome()
        if task.cgroup:
            self._trees.remove(task.cgroup)
        self._report({"kind": "ended", "id": task.id} | outcome)

    def _enforce_lease(self) -> None:
        lease, now_ms = self._lease, clock_ms()
        if not self._leased or now_ms < lease.signal_ms(grace_seconds=lease.length_ms / 1000):
            return
        self.reap()  # A task that has ended by itself keeps its outcome.
        sigkill_at = time.monotonic() + (lease.sigkill_ms - now_ms) / 1000
        table = self._look()
        for task in self._leased.values():
            if now_ms >= lease.signal_ms(task.grace_seconds):
                self._stop(task, sigkill_at, table, {"lease_expired": True})

    def _stop(self, task: Task, sigkill_at: float, table: Table, cause: Message) -> None:
        """The first cause stands."""
        task.sigkill_at = min(task.sigkill_at, sigkill_at)
        if task.id not in self._ending:
            self._ending[task.id] = task
            task.kill_requested, task.cause = True, cause
            is_over_limit = "over_limit_mib" in cause
            task.signal(table, signal.SIGKILL if is_over_limit else task.kill_signal)
            task.signal(table, signal.SIGCONT)  # A stopped process cannot clean up.
            if task.request.revocable:
                task.set_idle(table, False)

    def _on_exit(self, pid: int, wait_status: int, usage: resource.struct_rusage) -> None:
        self._unowned.pop(pid, None)
        task = self._owners.pop(pid, None)
        if task is None:
            return
        task.on_reaped(pid, usage)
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
