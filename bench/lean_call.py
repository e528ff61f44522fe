"""One streaming gRPC call on a connection of its own, in as little HTTP/2 as a master needs.

grpcio's client costs more for each connection than the master does, so with it one process that
stands in for a fleet would measure itself. Messages must be small: a frame holds 16 KiB, and the
master's windows are trusted to stay open. If one does not, the master hangs up.
"""

import asyncio
import struct
from collections.abc import Callable, Iterable
from enum import IntEnum

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">BHBBI")  # The length in two parts, the kind, the flags and the stream.
_MESSAGE = struct.Struct(">BI")  # Whether it is compressed, and its length.
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE, _WINDOW_BYTES = 4, 2**30
_CONNECTION, _STREAM = 0, 1


class _Kind(IntEnum):
    DATA = 0
    HEADERS = 1
    RST_STREAM = 3
    SETTINGS = 4
    PING = 6
    GOAWAY = 7
    WINDOW_UPDATE = 8


def opening(authority: str, tls: bool, method: str, metadata: Iterable[tuple[str, str]]) -> bytes:
    """All that a client sends before its first message."""
    headers = (
        (":method", "POST"),
        (":scheme", "https" if tls else "http"),
        (":path", method),
        (":authority", authority),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
        *metadata,
    )
    block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers)
    window = struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW_BYTES)
    return (
        _PREFACE
        + _frame(_Kind.SETTINGS, 0, _CONNECTION, window)
        + _frame(_Kind.WINDOW_UPDATE, 0, _CONNECTION, struct.pack(">I", _WINDOW_BYTES))
        + _frame(_Kind.HEADERS, _END_HEADERS, _STREAM, block)
    )


class LeanCall(asyncio.Protocol):
    def __init__(self, opening: bytes, receive: Callable[[bytes], None]) -> None:
        self.ended = asyncio.Event()
        self._opening, self._receive = opening, receive
        self._frames = self._messages = b""  # What has arrived of the next.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        transport.write(self._opening)

    def connection_lost(self, _: Exception | None) -> None:
        self.ended.set()

    def send(self, message: bytes) -> None:
        self._write(_Kind.DATA, 0, _STREAM, _MESSAGE.pack(False, len(message)) + message)

    def close(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        data = self._frames + data
        while len(data) >= _FRAME.size:
            high, low, kind, flags, _ = _FRAME.unpack_from(data)
            if len(data) < (end := _FRAME.size + (high << 16) + low):
                break
            self._take_frame(kind, flags, data[_FRAME.size : end])
            data = data[end:]
        self._frames = data

    def _take_frame(self, kind: int, flags: int, payload: bytes) -> None:
        match kind:
            case _Kind.DATA:
                self._take_data(payload)
            case _Kind.SETTINGS | _Kind.PING if not flags & _ACK:
                self._write(kind, _ACK, _CONNECTION, payload if kind == _Kind.PING else b"")
            case _Kind.HEADERS if flags & _END_STREAM:
                self.close()
            case _Kind.RST_STREAM | _Kind.GOAWAY:
                self.close()

    def _take_data(self, data: bytes) -> None:
        data = self._messages + data
        while len(data) >= _MESSAGE.size:
            if len(data) < (end := _MESSAGE.size + _MESSAGE.unpack_from(data)[1]):
                break
            self._receive(data[_MESSAGE.size : end])
            data = data[end:]
        self._messages = data

    def _write(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(_frame(kind, flags, stream, payload))


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME.pack(0, len(payload), kind, flags, stream) + payload


def _literal(text: str) -> bytes:
    assert len(text) < 127, "HPACK needs more than one byte for such a length"
    return bytes([len(text)]) + text.encode()
