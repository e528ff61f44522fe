"""The launcher's loop. It runs in its own directory, and serves one agent at a time."""

import fcntl
import os
import resource
import selectors
import signal
import socket
from pathlib import Path

from offerd_agent.launcher import processes
from offerd_agent.launcher.journal import Journal
from offerd_agent.launcher.lease import Lease
from offerd_agent.launcher.peer import Peer
from offerd_agent.launcher.protocol import PROTOCOL, SOCKET_NAME, Message
from offerd_agent.launcher.request import Request
from offerd_agent.launcher.supervisor import Supervisor, kill_leftovers
from offerd_agent.launcher.trees import Trees

STOP_GRACE_SECONDS = 1.0
_DEADLINE_POLL_SECONDS = 0.05
_FULL_DISK_POLL_SECONDS = 1.0
_DESCRIPTORS = 10_240  # Two for each task. macOS allows no more.


class Server:
    def __init__(self, version: str) -> None:
        self._version = version
        self._journal = Journal(Path("journal"), processes.boot_id())
        self._peer: Peer | None = None
        self._selector = selectors.DefaultSelector()
        self._trees = Trees(Path("cgroups"))
        self._supervisor = Supervisor(self._report, self._selector, self._trees)
        self._listener = _listen()
        self._wakeups = _wake_on_exits()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._wakeups, selectors.EVENT_READ, self._on_exits)

    def run(self, first_agent: socket.socket) -> None:
        self._recover()
        self._attach(first_agent)
        while self._peer or not self._supervisor.idle or self._holds_unsaved_outcomes():
            ready = self._selector.select(self._longest_wait())
            for key, _ in ready:
                key.data()
            self._obey_some()
            self._supervisor.settle()
            self._flush()
        self._trees.sweep_recorded()
        Path(SOCKET_NAME).unlink(missing_ok=True)

    def _holds_unsaved_outcomes(self) -> bool:
        if self._journal.failure:
            self._journal.rewrite()
        return bool(self._journal.failure and self._journal.launches)

    def _longest_wait(self) -> float | None:
        """Deadlines are polled, because a timeout stands still while the host is suspended."""
        if self._peer and (seconds := self._peer.seconds_until_due) is not None:
            return seconds
        if self._supervisor.has_deadlines:
            return _DEADLINE_POLL_SECONDS
        if not self._supervisor.idle:
            return self._supervisor.seconds_until_watch
        return _FULL_DISK_POLL_SECONDS if self._journal.failure else None

    def _recover(self) -> None:
        running = [each for each in self._journal.launches.values() if each["kind"] != "ended"]
        kill_leftovers(running, self._journal.same_boot)
        self._trees.sweep_recorded()
        for launch in running:
            self._report({"kind": "ended", "id": launch["id"], "lost": True})

    def _report(self, message: Message) -> None:
        self._journal.record(message)
        if self._peer:
            self._peer.send(message)

    def _on_exits(self) -> None:
        os.read(self._wakeups, 65_536)
        self._supervisor.reap()

    def _accept(self) -> None:
        self._attach(self._listener.accept()[0])

    def _attach(self, connection: socket.socket) -> None:
        self._detach()
        self._peer = Peer(connection)
        self._selector.register(connection, selectors.EVENT_READ, self._receive)
        hello = {"kind": "hello", "protocol": PROTOCOL, "version": self._version}
        launches = [
            launch | {"dying": self._supervisor.is_dying(launch_id)}
            for launch_id, launch in self._journal.launches.items()
        ]
        self._peer.send(hello | {"pid": os.getpid(), "launches": launches})
        self._flush()

    def _detach(self) -> None:
        if peer := self._peer:
            self._peer = None
            self._selector.unregister(peer.socket)
            peer.socket.close()
            if peer.stop_on_detach:
                self._supervisor.kill_all(STOP_GRACE_SECONDS)

    def _receive(self) -> None:
        if self._peer and not self._peer.orders and not self._peer.receive():
            self._detach()

    def _obey_some(self) -> None:
        """One start a turn, so that the master refills the first slots while the next start."""
        while self._peer and self._peer.orders:
            self._obey(order := self._peer.orders.popleft(), self._peer)
            if order["kind"] == "start":
                break

    def _obey(self, order: Message, peer: Peer) -> None:
        match order["kind"]:
            case "start" if order["id"] not in self._journal.launches:
                self._start(order)
            case "lease":
                self._supervisor.renew(Lease(order["heard_ms"], order["length_ms"]))
            case "kill":
                self._supervisor.kill(
                    order["id"], order.get("most_grace_seconds"), order.get("cause", {})
                )
            case "resize":
                self._supervisor.resize(order["id"], Request.of(order))
            case "conclude":
                self._report({"kind": "ended", "id": order["id"], "reported": order["status"]})
            case "forget":
                self._journal.record(order)
            case "measure":
                peer.send(self._supervisor.measure())
            case "attach":
                peer.stop_on_detach = order["stop_on_detach"]
            case "stop_all":
                self._supervisor.kill_all(STOP_GRACE_SECONDS)

    def _start(self, order: Message) -> None:
        """On record first, or the launcher's death could leave a process that nobody knows of."""
        self._journal.record({"kind": "starting", "id": order["id"]})
        if failure := self._journal.failure:
            error = f"cannot record the launch in the agent's work directory: {failure}"
            self._report({"kind": "ended", "id": order["id"], "error": error, "exit_code": 126})
        else:
            self._supervisor.start(order)

    def _flush(self) -> None:
        if peer := self._peer:
            peer.flush()
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if peer.is_blocked else 0)
            self._selector.modify(peer.socket, events, self._receive)


def _listen() -> socket.socket:
    Path(SOCKET_NAME).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET_NAME)
    listener.listen()
    return listener


def _wake_on_exits() -> int:
    """Return a descriptor that becomes readable when a child has exited."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader


def _shed_inheritance() -> None:
    """Tasks inherit ignored and blocked signals, and standard input, from this process."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Popen itself restores the two that Python ignores.
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)


def _allow_many_pipes() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


def main(version: str) -> None:
    """Standard input is a socket to the agent that started this process."""
    first_agent = socket.socket(fileno=os.dup(0))
    _shed_inheritance()
    _allow_many_pipes()
    processes.adopt_orphans()
    with Path("lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SystemExit("another launcher holds the directory, and does not answer") from None
        Server(version).run(first_agent)
