"""Finds a master for the blocking client, and finds one again when it goes away."""

import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import grpc

from offerd import rpc
from offerd.client.views import ClusterInfo
from offerd.connection import Connection
from offerd.errors import OfferdError, Unauthenticated, Unreachable
from offerd.v1.operator_pb2 import GetClusterRequest
from offerd.v1.operator_pb2_grpc import OperatorServiceStub

CONNECT_SECONDS = 5.0
CALL_SECONDS = 60.0

_T = TypeVar("_T")
# A connection as it is, the path of its file, or None for the usual places.
Source = Connection | str | os.PathLike[str] | None


class Link(NamedTuple):
    """A channel to a master that has answered."""

    address: str
    channel: grpc.Channel
    stub: OperatorServiceStub
    credentials: tuple[tuple[str, str], ...]
    cluster: ClusterInfo


class Dialer:
    """Each `call` is given a stub, and the keywords to pass on to its method."""

    def __init__(
        self,
        source: Source,
        patience_seconds: float,
        on_outage: Callable[[Unreachable], None] | None,
    ) -> None:
        # The caller may change its directory before the file is read again.
        self._source = source if isinstance(source, Connection) else _absolute(source)
        self.connection = self._read_connection()
        self._patience_seconds = patience_seconds
        self._on_outage = on_outage
        self._link: Link | None = None
        self._has_dialled = self._was_answered = False

    def link(self) -> Link:
        """The one that all short calls share."""
        self._link = self._link or self._connect()
        return self._link

    def close(self) -> None:
        if self._link:
            self._link.channel.close()
            self._link = None

    def ask(self, call: Callable[..., _T]) -> _T:
        """Make a call that is safe to repeat. The master that answered last time may be gone."""
        if self._link:
            with suppress(Unreachable, Unauthenticated):
                return self.ask_once(call)
        return self.ask_once(call)

    def ask_once(self, call: Callable[..., _T]) -> _T:
        link = self.link()
        try:
            with _translated(link.address):
                return call(link.stub, metadata=link.credentials, timeout=CALL_SECONDS)
        except (Unreachable, Unauthenticated):
            self.close()
            raise

    def follow(self, call: Callable[..., Iterator[_T]]) -> Generator[_T, None, None]:
        """Read a stream on a channel of its own, and again whenever it breaks."""
        give_up_at, delays = None, rpc.backoff_seconds(longest=1)
        while True:
            try:
                link = self._connect()
                give_up_at = None
                with link.channel, _translated(link.address):
                    yield from call(link.stub, metadata=link.credentials)
                return
            except Unreachable as error:
                if not self._was_answered:
                    raise
                if give_up_at is None:
                    give_up_at = time.monotonic() + self._patience_seconds
                    if self._on_outage:
                        self._on_outage(error)
                if time.monotonic() >= give_up_at:
                    raise
                time.sleep(next(delays))

    def _connect(self) -> Link:
        if self._has_dialled:
            with suppress(OfferdError):  # While its file is away, the last one is the best guess.
                self.connection = self._read_connection()
        self._has_dialled = True
        connection, causes = self.connection, []
        for address in connection.masters:
            try:
                link = _greet(connection, address)
            except Unreachable as error:
                causes.append(str(error))
            else:
                self._was_answered = True
                return link
        raise Unreachable("\n".join(causes))

    def _read_connection(self) -> Connection:
        source = self._source
        return source if isinstance(source, Connection) else Connection.find(source)


def _greet(connection: Connection, address: str) -> Link:
    channel, credentials = rpc.open_channel(address, connection), rpc.credentials(connection)
    stub = OperatorServiceStub(channel)
    try:
        with _translated(address):
            reply = stub.GetCluster(
                GetClusterRequest(), metadata=credentials, timeout=CONNECT_SECONDS
            )
    except BaseException:
        channel.close()
        raise
    return Link(address, channel, stub, credentials, ClusterInfo.decode(reply))


def _absolute(path: str | os.PathLike[str] | None) -> Path | None:
    return Path(path).absolute() if path else None


@contextmanager
def _translated(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise rpc.translate(error, address) from None
