"""The launcher's end of its connection to the agent."""

import socket
import time
from collections import deque

from offerd_agent.launcher.protocol import Decoder, Message, encode

# A message costs the master a round and a commit. So while tasks that have only just started may
# yet end, news waits for them: this long at most, or until it frees this many slots.
_HOLD_SECONDS = 0.01
_ENDS_PER_MESSAGE = 8
_READ_BYTES = 2**16


class Peer:
    """Writes never block: a frozen agent must not hold up a kill."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.orders: deque[Message] = deque()  # Read, and not yet obeyed.
        self.stop_on_detach = False
        self._decoder = Decoder()
        self._unsent = bytearray()
        self._held_until: float | None = None
        self._held_starts: set[str] = set()  # Of tasks that still run.
        self._held_ends = 0

    @property
    def is_blocked(self) -> bool:
        """After a `flush`: whether the socket took less than is due."""
        return bool(self._unsent) and self._held_until is None

    @property
    def seconds_until_due(self) -> float | None:
        """Until there is something to do for it, whatever its socket does."""
        if self.orders:
            return 0
        return None if self._held_until is None else max(0, self._held_until - time.monotonic())

    def receive(self) -> bool:
        """Return whether the agent is still there."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self.orders += self._decoder.feed(data)
        return bool(data)

    def send(self, message: Message) -> None:
        if not self._unsent:
            self._held_until = time.monotonic() + _HOLD_SECONDS
        self._unsent += encode([message])
        if message["kind"] == "started":
            self._held_starts.add(message["id"])
        elif message["kind"] == "ended":
            self._held_starts.discard(message["id"])
            self._held_ends += 1
        else:
            self._held_until = None

    def flush(self) -> None:
        expects_more = (self._held_starts or self.orders) and self._held_ends < _ENDS_PER_MESSAGE
        if not self._unsent or (expects_more and time.monotonic() < (self._held_until or 0)):
            return
        self._held_until, self._held_starts, self._held_ends = None, set(), 0
        try:
            del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()  # The next read detaches it, after its last orders.
