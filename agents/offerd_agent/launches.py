"""Every launch that the agent knows, and the updates that the master has yet to hear.

It does no I/O: orders for the launcher leave through `send`, and time is an argument.
"""

import logging
import signal
from collections import OrderedDict
from collections.abc import Callable, Iterable

from offerd.core.status import Reason, Status, TaskState
from offerd.errors import Invalid
from offerd.v1.agent_pb2 import Launch
from offerd.wire import decode_resources
from offerd_agent.gpus.queue import GpuQueue
from offerd_agent.launcher.lease import Lease
from offerd_agent.launcher.protocol import Message

log = logging.getLogger(__name__)

REMEMBERED_LAUNCHES = 10_000

_STAGING = Status(TaskState.STAGING)
_RUNNING = Status(TaskState.RUNNING)
_FINISHED = Status(TaskState.FINISHED, 0, Reason.EXITED)
_LOST = Status(TaskState.LOST, None, Reason.LAUNCHER_LOST, "the launcher died, or its host did")
_EXPIRED = Status(TaskState.LOST, None, Reason.LEASE_EXPIRED, "no master renewed its lease in time")
_NEVER_STARTED = Status(TaskState.KILLED, None, Reason.KILLED, "killed while it waited for a GPU")
_UNKNOWN = Status(TaskState.KILLED, None, Reason.UNKNOWN_TASK, "killed before it reached the agent")


class Launches:
    def __init__(
        self,
        start_order: Callable[[Launch], Message],
        send: Callable[[Message], None],
        gpus: GpuQueue,
        on_news: Callable[[], None],
    ) -> None:
        self.live: dict[str, Status] = {}
        self.ended: dict[str, Status] = {}  # Until the master acknowledges them.
        self.unsent: dict[str, Status] = {}
        self.leased: set[str] = set()  # The live ones that may run at most once.
        self.on_end: Callable[[str], None] = lambda launch_id: None
        self.gpus = gpus
        self._start_order = start_order
        self._send = send
        self._on_news = on_news
        self._acknowledged: OrderedDict[str, None] = OrderedDict()
        self._entrusted: set[str] = set()
        self._lease = Lease()
        self._stopping = False

    def __contains__(self, launch_id: str) -> bool:
        return launch_id in self.live or launch_id in self.ended

    def start(self, launch: Launch, now_ms: int) -> None:
        launch_id = launch.launch_id
        if self._stopping or launch_id in self or launch_id in self._acknowledged:
            return
        if launch.command.at_most_once:
            if self._lease.is_over(now_ms):
                self._update(launch_id, _EXPIRED)
                return
            self.leased.add(launch_id)
            self._pass_lease_on()
        try:
            order = self._start_order(launch)
            if gpu_milli := decode_resources(launch.resources).quantities.get("gpus"):
                self.gpus.add(order, gpu_milli)
            else:
                self._send(order)
            self.live[launch_id] = _STAGING
        except Invalid as error:
            self._update(launch_id, Status(TaskState.FAILED, 126, Reason.START_FAILED, str(error)))

    def renew(self, lease: Lease, now_ms: int) -> None:
        if lease.heard_ms < self._lease.heard_ms or lease == self._lease:
            return
        if self._lease.is_over(now_ms):  # The master may have given these up meanwhile.
            for launch_id in [each for each in self.gpus.waiting if each in self.leased]:
                self._update(launch_id, _EXPIRED)
        self._lease = lease
        self._pass_lease_on()

    def kill(self, launch_id: str) -> None:
        if launch_id in self.gpus.waiting:
            self._update(launch_id, _NEVER_STARTED)
        elif launch_id in self.live:
            self._send({"kind": "kill", "id": launch_id})
        elif launch_id not in self.ended:
            self._update(launch_id, _UNKNOWN)

    def stop_all(self) -> None:
        self._stopping = True
        for launch_id in list(self.gpus.waiting):
            self.kill(launch_id)
        self._send({"kind": "stop_all"})

    def acknowledge(self, launch_ids: Iterable[str]) -> None:
        if forgotten := [each for each in launch_ids if self.ended.pop(each, None)]:
            self._send({"kind": "forget", "ids": forgotten})
            self._acknowledged.update(dict.fromkeys(forgotten))
            while len(self._acknowledged) > REMEMBERED_LAUNCHES:
                self._acknowledged.popitem(last=False)

    def repeat_updates(self) -> None:
        """What was sent on an earlier stream may never have arrived."""
        running = {each: status for each, status in self.live.items() if status is _RUNNING}
        self.unsent = running | self.ended

    def on_launcher_lost(self) -> None:
        """Orders that are sent from now on wait for the next launcher."""
        self._entrusted = self.live.keys() - self.gpus.waiting.keys()

    def on_launcher_found(self, events: Iterable[Message]) -> None:
        """Take the launcher's word for what runs. What it was given and does not know is lost."""
        for event in events:
            self._entrusted.discard(event["id"])
            self.on_event(event)
        for launch_id in sorted(self._entrusted):
            self._update(launch_id, _LOST)
        self._entrusted.clear()
        self._pass_lease_on()

    def on_event(self, event: Message) -> None:
        """A `started` or an `ended`. After a restart, only the launcher knows what tasks hold."""
        if event["id"] in self.ended:
            return
        if shares := event.get("gpus"):
            self.gpus.pool.held[event["id"]] = shares
        if event.get("leased"):
            self.leased.add(event["id"])
        self._update(event["id"], _status_of(event))

    def _pass_lease_on(self) -> None:
        """A new agent has none yet, and the launcher keeps to the one that it has."""
        if self.leased and self._lease.length_ms:
            self._send({"kind": "lease"} | self._lease._asdict())

    def _update(self, launch_id: str, status: Status) -> None:
        if launch_id in self.ended:
            return
        log.debug("launch changed", extra={"launch_id": launch_id, "state": status.state})
        self.unsent[launch_id] = status
        self._on_news()
        if status is _RUNNING:
            self.live[launch_id] = status
        else:
            self.live.pop(launch_id, None)
            self.ended[launch_id] = status
            self.leased.discard(launch_id)
            self.gpus.release(launch_id)
            self.on_end(launch_id)


def _status_of(event: Message) -> Status:
    match event:
        case {"kind": "started"}:
            return _RUNNING
        case {"lease_expired": True}:
            return _EXPIRED
        case {"returncode": 0, "killed": False}:
            return _FINISHED
        case {"returncode": int(code), "killed": True}:
            exit_code = code if code >= 0 else 128 - code
            return Status(TaskState.KILLED, exit_code, Reason.KILLED, "killed on request")
        case {"returncode": int(code)} if code < 0:
            message = f"ended by signal {-code} ({signal.strsignal(-code)})"
            return Status(TaskState.FAILED, 128 - code, Reason.SIGNALLED, message)
        case {"returncode": int(code)}:
            return Status(TaskState.FAILED, code, Reason.EXITED, f"exited with {code}")
        case {"error": str(message), "exit_code": int(code)}:
            return Status(TaskState.FAILED, code, Reason.START_FAILED, message)
    return _LOST
