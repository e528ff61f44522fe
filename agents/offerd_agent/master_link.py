"""The agent's stream to the master, and the search for one that answers."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import grpc

from offerd import rpc
from offerd.connection import Connection
from offerd.errors import Conflict, Invalid, OfferdError, Unauthenticated, Unreachable
from offerd.together import run_together
from offerd.v1.agent_pb2 import ConnectRequest, ConnectResponse, Register, Registered
from offerd.v1.agent_pb2_grpc import AgentServiceStub
from offerd.wire import encode_status
from offerd_agent.hostname import default_hostname
from offerd_agent.launches import Launches
from offerd_agent.load.sampler import Sampler
from offerd_agent.output import OutputReads
from offerd_agent.workdir import WorkDir

log = logging.getLogger(__name__)

REGISTRATION_SECONDS = 15
_UPDATES_PER_MESSAGE = 1000  # Each is under 1 KiB.

_Call = grpc.aio.StreamStreamCall[ConnectRequest, ConnectResponse]


@dataclass(slots=True)
class MasterLink:
    identity: Register
    work_dir: WorkDir
    launches: Launches
    sampler: Sampler
    news: asyncio.Event  # Set when there is something to send.
    registered: bool = False
    _epoch: int = 0

    async def run(self, connection: Connection, reread: Callable[[], Connection] | None) -> None:
        """Stay connected. Only a master's refusal ends this."""
        await self.sampler.first_look.wait()
        delays = rpc.backoff_seconds()
        while True:
            for address in connection.masters:
                cause = await self._try(address, connection)
                what = "lost the master" if self.registered else "no master yet"
                log.warning(f"{what}; will retry", extra={"master": address, "cause": cause})
                if self.registered:
                    self.registered, delays = False, rpc.backoff_seconds()
            await asyncio.sleep(next(delays))
            if reread:
                connection = self._refreshed(connection, reread)

    def _refreshed(self, connection: Connection, reread: Callable[[], Connection]) -> Connection:
        try:
            fresh = reread()
        except OfferdError as error:
            log.warning("keeping the connection as it was", extra={"cause": str(error)})
            return connection
        if fresh.token != connection.token:
            self._epoch = 0  # Another cluster, which counts from its own start.
        return fresh

    async def _try(self, address: str, connection: Connection) -> str:
        """Serve one stream for as long as it lasts, and return why it ended."""
        try:
            async with rpc.open_async_channel(address, connection) as channel:
                call = AgentServiceStub(channel).Connect(metadata=rpc.credentials(connection))
                await self._serve(call, address)
        except grpc.RpcError as failure:
            error = rpc.translate(failure, address)
            if isinstance(error, Invalid | Conflict | Unauthenticated):
                raise type(error)(f"the master at {address} refused this agent: {error}") from None
            return str(error)
        except TimeoutError:
            return "the master is silent"
        except Unreachable as error:
            return str(error)
        return "the stream ended"

    async def _serve(self, call: _Call, address: str) -> None:
        async with asyncio.timeout(REGISTRATION_SECONDS):
            await _write(call, self._registration(address))
            first = await _read(call)
        terms = first.registered
        self._accept(terms)
        log.info("registered", extra={"master": address, "epoch": terms.epoch})
        reads = OutputReads(self.work_dir, self.launches, self.news)
        self.launches.on_end = reads.check
        self._obey(first, reads)
        await run_together(
            self._receive(call, reads, rpc.MISSED_HEARTBEATS * terms.heartbeat_seconds),
            self._send(call, reads, terms.report_seconds),
            reads.poll(),
        )

    def _registration(self, address: str) -> ConnectRequest:
        message = ConnectRequest(register=self.identity, load=self.sampler.report())
        message.register.hostname = self.identity.hostname or default_hostname(address)
        message.register.launch_ids.extend([*self.launches.live, *self.launches.ended])
        self.launches.repeat_updates()
        self._add_updates(message, len(self.launches.unsent))
        return message

    def _accept(self, terms: Registered) -> None:
        periods = (terms.report_seconds, terms.heartbeat_seconds, terms.window_seconds)
        if not all(seconds > 0 for seconds in periods):
            raise Unreachable("the master's answer to the registration is incomplete")
        if terms.epoch < self._epoch:
            raise Unreachable(
                f"the master's epoch is {terms.epoch}, and this agent has served {self._epoch}; "
                "if the master's state was replaced on purpose, restart the agent"
            )
        self.registered, self._epoch = True, terms.epoch
        self.sampler.adjust(terms.window_seconds, terms.report_seconds)

    async def _receive(self, call: _Call, reads: OutputReads, silence_seconds: float) -> None:
        while True:
            async with asyncio.timeout(silence_seconds):
                message = await _read(call)
            self._obey(message, reads)

    def _obey(self, message: ConnectResponse, reads: OutputReads) -> None:
        for launch in message.launches:
            if launch.epoch >= self._epoch:
                self.launches.start(launch)
            else:
                log.warning("ignored an old epoch's launch", extra={"launch_id": launch.launch_id})
        for kill in message.kills:
            self.launches.kill(kill.launch_id)
        self.launches.acknowledge(message.acknowledged_launch_ids)
        for read in message.reads:
            reads.add(read)

    async def _send(self, call: _Call, reads: OutputReads, report_seconds: float) -> None:
        """The stream's only writer. All that happens during one write goes into the next."""
        loop = asyncio.get_running_loop()
        while True:
            timer = loop.call_later(report_seconds, self.sampler.ask_for_report)
            try:
                while not self.sampler.report_is_due:
                    await self.news.wait()
                    self.news.clear()
                    while (self.launches.unsent or reads.ready) and not self.sampler.report_is_due:
                        await _write(call, self._fill(ConnectRequest(), reads))
            finally:
                timer.cancel()
            await _write(call, self._fill(ConnectRequest(load=self.sampler.report()), reads))
            self.news.set()  # More may be left than one message holds.

    def _fill(self, message: ConnectRequest, reads: OutputReads) -> ConnectRequest:
        self._add_updates(message, _UPDATES_PER_MESSAGE)
        size_bytes = 0
        while reads.ready and size_bytes < rpc.BATCH_BYTES:
            message.output.append(chunk := reads.answer_next())
            size_bytes += chunk.ByteSize()
        return message

    def _add_updates(self, message: ConnectRequest, limit: int) -> None:
        unsent = self.launches.unsent
        for launch_id in list(islice(unsent, limit)):
            message.updates.add(launch_id=launch_id, status=encode_status(unsent.pop(launch_id)))


async def _write(call: _Call, message: ConnectRequest) -> None:
    with suppress(asyncio.InvalidStateError):  # The stream has ended; a read tells why.
        await call.write(message)


async def _read(call: _Call) -> ConnectResponse:
    message = await call.read()
    if not isinstance(message, ConnectResponse):
        raise Unreachable("the master ended the stream")
    return message
