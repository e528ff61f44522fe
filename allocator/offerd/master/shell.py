"""Owns the core. Each time the loop wakes, it stores one batch of effects and then sends it."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

from offerd.core import effects
from offerd.core.allocator import Allocator
from offerd.core.books.records import Record
from offerd.core.events import Event
from offerd.core.state import State
from offerd.errors import OfferdError, Unreachable
from offerd.master import codec
from offerd.master.config import MasterConfig
from offerd.master.delivery import Delivery
from offerd.master.metrics import Metrics
from offerd.master.store import Store
from offerd.master.streams import Peers
from offerd.v1 import agent_pb2, framework_pb2

log = logging.getLogger(__name__)

_REPORTS_PER_HEARTBEAT = 3  # Answering every report would cost half as much again as taking it.


class Shell:
    def __init__(self, config: MasterConfig, store: Store) -> None:
        self.config = config
        self.agents = Peers(
            agent_pb2.ConnectResponse, config.report_ms / 1000, _REPORTS_PER_HEARTBEAT
        )
        self.frameworks = Peers(framework_pb2.SubscribeResponse, config.heartbeat_ms / 1000, 1)
        self.metrics = Metrics(lambda: self.state, config.metrics)
        self._store = store
        self._delivery = Delivery(self.agents, self.frameworks)
        self._loop = asyncio.get_running_loop()
        self._clock_offset = time.time() - time.monotonic()
        self._timer: tuple[int, asyncio.TimerHandle] | None = None
        self._next_flush: asyncio.Future[OfferdError | None] | None = None
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._stopped = False
        self._allocator = self._restore()
        self.flush_soon()

    @property
    def state(self) -> State:
        """For reading. Every change goes through `apply`."""
        return self._allocator.state

    def now_ms(self) -> int:
        """Time since the Unix epoch, which does not jump when the host's clock is set."""
        return int((time.monotonic() + self._clock_offset) * 1000)

    def apply(self, event: Event) -> None:
        try:
            self._allocator.handle(event, self.now_ms())
        except OfferdError:
            raise
        except Exception as error:
            raise self._start_over(error) from None
        self.flush_soon()

    async def committed(self) -> None:
        """Wait until all that has been applied is stored. A reply waits for what it reflects."""
        if self._next_flush and (error := await asyncio.shield(self._next_flush)):
            raise error

    async def catch_up(self) -> None:
        """Bring the core's clock up to now, and place what can be placed, before reading."""
        self.flush_soon()
        await self.committed()

    @contextmanager
    def watching(self, record_id: str) -> Iterator[asyncio.Event]:
        """An event that is set whenever a change to this job or task has been stored."""
        changed = asyncio.Event()
        self._watchers.setdefault(record_id, set()).add(changed)
        try:
            yield changed
        finally:
            self._watchers[record_id].discard(changed)
            if not self._watchers[record_id]:
                del self._watchers[record_id]

    def flush_soon(self) -> None:
        """Whatever else arrives in this turn of the loop joins the batch, with no timer."""
        if self._next_flush is None and not self._stopped:
            self._next_flush = self._loop.create_future()
            self._loop.call_soon(self._flush)

    def stop(self) -> None:
        self._flush()
        self._stopped = True
        self._disconnect_all(Unreachable("the master is stopping"))

    def _flush(self) -> None:
        flushed, self._next_flush = self._next_flush, None
        if flushed is None:
            return
        try:
            self._store_and_send()
        except Exception as error:
            flushed.set_result(self._start_over(error))
        else:
            flushed.set_result(None)
        self._set_timer()

    def _store_and_send(self) -> None:
        with self.metrics.round_seconds.time():
            batch = self._allocator.settle(self.now_ms())
        changes: dict[str, Record | None] = {}
        for effect in batch:
            if isinstance(effect, effects.Save):
                changes[codec.key_of(effect.record)] = effect.record
            elif isinstance(effect, effects.Forget):
                changes[codec.key_of(effect.record)] = None
            else:
                self._delivery.draft(self.state, effect)
        if changes:
            self._store.commit(changes)
        self.agents.release()
        self.frameworks.release()
        for record in filter(None, changes.values()):
            for changed in self._watchers.get(record.id, ()):
                changed.set()

    def _set_timer(self) -> None:
        """An early timer is harmless, so one is only ever moved forward."""
        wake_ms = self._allocator.wake_at_ms
        if wake_ms is None or (self._timer and self._timer[0] <= wake_ms):
            return
        if self._timer:
            self._timer[1].cancel()
        delay = max(wake_ms - self.now_ms(), 1) / 1000
        self._timer = wake_ms, self._loop.call_later(delay, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self.flush_soon()

    def _restore(self) -> Allocator:
        records, epoch = self._store.load(), self._store.epoch
        return Allocator(self.config, Random(), epoch=epoch, records=records, now_ms=self.now_ms())

    def _start_over(self, cause: Exception) -> OfferdError:
        """The books may be ahead of the store: drop them, and all that is unsent."""
        log.error("rebuilding the state from the store", exc_info=cause)
        error = Unreachable(f"the master could not store the change: {cause}")
        if self._next_flush:
            self._next_flush.set_result(error)
            self._next_flush = None
        self._disconnect_all(error)
        serial = self.state.serial
        self._allocator = self._restore()
        self.state.serial = serial  # The epoch is the same, and no offer id may come twice.
        return error

    def _disconnect_all(self, error: OfferdError) -> None:
        self.agents.close(error)
        self.frameworks.close(error)
