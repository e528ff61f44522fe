"""A model of the launcher and its processes, which speaks the real one's protocol."""

import asyncio
from dataclasses import dataclass

from offerd_agent.launcher.lease import Lease
from tests.faults.loop import outside

_SOCKET_SECONDS = 0.002


@dataclass(eq=False)
class Run:
    """One process, and what really became of it."""

    id: str
    host: object
    cpus: int
    exit_code: int
    leased: bool
    alive: bool = True
    killed: bool = False
    expired: bool = False
    wiped: bool = False  # It, or the record of its end, was lost with the host.


class Launcher:
    def __init__(self, world, host):
        self.journal = {}
        self._world, self._host = world, host
        self._runs = {}  # Stands for the output directories too, which forbid a second start.
        self._lease = Lease()
        self._link = None

    def attach(self, link):
        self._link = link
        return list(self.journal.values())

    def obey(self, link, order):
        if link is not self._link:
            return
        match order["kind"]:
            case "start" if order["id"] not in self.journal:
                self._start(order)
            case "kill" if (run := self._runs.get(order["id"])) and run.alive:
                self._world.judge.killed(run)
                run.killed = True
                outside(self._world.random.uniform(0, 2), self._end, run, -15)
            case "lease":
                self._lease = lease = Lease(order["heard_ms"], order["length_ms"])
                left_ms = lease.sigkill_ms - self._host.uptime_ms()
                outside(left_ms / 1000, self._enforce, lease)
            case "forget":
                for launch_id in order["ids"]:
                    self.journal.pop(launch_id, None)

    def die(self, disk_forgets=False):
        """The next launcher kills what is left, and reports it lost. Nothing is ever synced."""
        if self._link:
            self._link.hear(None)
        self._link, self._lease = None, Lease()
        for run in list(self._runs.values()):
            if run.alive:
                run.alive, run.wiped = False, True
                self._report({"kind": "ended", "id": run.id, "lost": True})
            if disk_forgets and run.id in self.journal:
                run.wiped = True
                del self.journal[run.id], self._runs[run.id]

    def _start(self, order):
        if order["id"] in self._runs:
            self._report({"kind": "ended", "id": order["id"], "lost": True})
            return
        if order["leased"] and self._lease.is_over(self._host.uptime_ms()):
            self._report({"kind": "ended", "id": order["id"], "lease_expired": True})
            return
        _, cpus, seconds, exit_code = order["argv"]
        run = Run(order["id"], self._host, int(cpus), int(exit_code), order["leased"])
        self._runs[run.id] = run
        self._report({"kind": "started", "id": run.id, "leased": run.leased})
        self._world.judge.started(run)
        if self._world.strikes("reboot before a start is told", 0.02):
            outside(0, self._host.reboot)
        elif self._world.strikes("agent crash before a start is told", 0.02):
            outside(0, self._host.crash)
        outside(float(seconds), self._end, run, run.exit_code)

    def _enforce(self, lease):
        """As late as can be: every task here ignores its signal, and waits for SIGKILL."""
        for run in self._runs.values() if lease is self._lease else ():
            if run.alive and run.leased:
                run.alive, run.expired = False, True
                self._report({"kind": "ended", "id": run.id, "lease_expired": True})

    def _end(self, run, returncode):
        if run.alive:
            run.alive = False
            outcome = {"returncode": returncode, "killed": run.killed}
            self._report({"kind": "ended", "id": run.id} | outcome)

    def _report(self, event):
        self._world.tell(f"the launcher of {self._host.name}: {event}")
        self.journal[event["id"]] = event
        if self._link:
            self._link.hear(event)


class Link:
    """Takes the place of the agent's `LauncherLink`. Unsent orders die with the agent."""

    pid = 0
    is_attached = True

    def __init__(self, launcher):
        self._launcher = launcher
        self._events = asyncio.Queue()
        self._unsent = []

    async def attach(self):
        self._unsent.clear()
        return self._launcher.attach(self)

    def hear(self, event):
        self._events.put_nowait(event)

    async def listen(self, on_event):
        while event := await self._events.get():
            on_event(event)

    def send(self, order):
        if not self._unsent:
            asyncio.get_running_loop().call_later(_SOCKET_SECONDS, self._flush)
        self._unsent.append(order)

    async def close(self, wait_for_exit):
        pass

    def _flush(self):
        orders, self._unsent = self._unsent, []
        for order in orders:
            self._launcher.obey(self, order)
