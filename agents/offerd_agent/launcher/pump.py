"""Carries output from a task's pipe to disk. A task could truncate a file; a pipe it cannot."""

import os
import selectors

from offerd_agent.launcher.segments import SegmentWriter

_buffer = memoryview(bytearray(2**20))  # All that a pipe can hold, even one that a task enlarged.


class Pump:
    def __init__(self, pipe: int, writer: SegmentWriter, selector: selectors.BaseSelector) -> None:
        self._pipe: int | None = pipe
        self._writer = writer
        self._selector = selector
        os.set_blocking(pipe, False)
        selector.register(pipe, selectors.EVENT_READ, self._move)

    def finish(self) -> None:
        """Take what is left, without waiting for a process that got away with the other end."""
        self._move()
        self._close()

    def _move(self) -> None:
        if self._pipe is None:
            return
        try:
            count = os.readv(self._pipe, [_buffer])
        except BlockingIOError:
            return
        if count:
            self._writer.write(_buffer[:count])
        else:
            self._close()

    def _close(self) -> None:
        if self._pipe is not None:
            self._selector.unregister(self._pipe)
            os.close(self._pipe)
            self._pipe = None
