"""An event loop on a virtual clock, shared by processes that can be frozen at any await."""

import asyncio
from collections import deque
from contextvars import Context, ContextVar
from types import SimpleNamespace

CURRENT = ContextVar("process", default=None)
_SKIPPED = SimpleNamespace(_cancelled=True)


class Process:
    """Owns the tasks and callbacks that descend from it. One that is killed never thaws."""

    def __init__(self, name):
        self.name = name
        self.alive = True
        self.frozen = False
        self.streams = []
        self.held = []
        asyncio.get_running_loop().processes.append(self)

    def spawn(self, coroutine):
        context = Context()
        context.run(CURRENT.set, self)
        return asyncio.get_running_loop().create_task(coroutine, context=context)

    def kill(self):
        self.alive, self.frozen = False, True

    def thaw(self):
        if self.alive:
            self.frozen = False
            asyncio.get_running_loop()._ready.extend(self.held)
            self.held.clear()


class _Ready(deque):
    """The loop's queue of callbacks. Those of a frozen process are set aside for its thaw."""

    def popleft(self):
        handle = super().popleft()
        process = handle._context.get(CURRENT)
        if process and process.frozen:
            process.held.append(handle)
            return _SKIPPED
        return handle


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 1000.0
        self.processes = []
        self._tasks = []  # Or the collector would run a dead process's `finally` blocks.
        self._selector, self._ready = self, _Ready()

    def time(self):
        return self.now

    def select(self, timeout):
        assert timeout is not None, "everything waits, and nothing is due"
        self.now += timeout

    def create_task(self, coroutine, **options):
        self._tasks.append(task := super().create_task(coroutine, **options))
        return task

    def run_in_executor(self, executor, function, *args):
        (future := self.create_future()).set_result(function(*args))
        return future

    async def unwind(self):
        """End every other task, those of the dead included."""
        for process in self.processes:
            process.alive = True
            process.thaw()
        own = asyncio.current_task()
        while pending := [task for task in self._tasks if not task.done() and task is not own]:
            for task in pending:
                task.cancel()
            await asyncio.wait(pending, timeout=1)

    def _process_events(self, events):
        pass


def outside(seconds, callback, *args):
    """Schedule what the world does, whatever becomes of the calling process."""
    asyncio.get_running_loop().call_later(seconds, callback, *args, context=Context())
