"""The events that wait for one executor. Each is handed out once."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator

MAX_BACKLOG_BYTES = 16 * 2**20


class Mailbox:
    def __init__(self) -> None:
        self._records: deque[bytes] = deque()
        self._size = 0
        self._wake = asyncio.Event()
        self._reader: object = None

    def put(self, kind: str, payload: object = None) -> None:
        self.put_json(kind, json.dumps(payload or {}))

    def put_json(self, kind: str, payload: str) -> None:
        self._records.append(record := _record(kind, payload))
        self._size += len(record)
        self._wake.set()

    def offer(self, kind: str, payload: object) -> None:
        """For what may be lost: an executor that does not read must not fill the agent's memory."""
        if self._size < MAX_BACKLOG_BYTES:
            self.put(kind, payload)

    def open(self, subscribed: str) -> AsyncIterator[bytes]:
        """Take over from any earlier reader. What that one had yet to get is void."""
        self.close()
        self._records.clear()
        self._size, self._wake, self._reader = 0, asyncio.Event(), object()
        self.put_json("SUBSCRIBED", subscribed)
        return self._read(self._reader)

    def close(self) -> None:
        self._reader = None
        self._wake.set()

    async def _read(self, reader: object) -> AsyncIterator[bytes]:
        while self._reader is reader:
            if self._records:
                self._size -= len(record := self._records.popleft())
                yield record
            else:
                self._wake.clear()
                await self._wake.wait()


def _record(kind: str, payload: str) -> bytes:
    event = f'{{"type":"{kind}","{kind.lower()}":{payload}}}'.encode()
    return b"%d\n%b" % (len(event), event)
