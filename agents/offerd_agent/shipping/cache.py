"""Bundles by their hash: from the agent's own disk, or else from the master."""

import logging
import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import grpc

from offerd import rpc
from offerd.bundle import MAX_PACKED_BYTES
from offerd.errors import Invalid, TooFast, Unauthenticated, Unreachable
from offerd.masters import Masters
from offerd.v1.agent_pb2 import GetBundleRequest
from offerd.v1.agent_pb2_grpc import AgentServiceStub

log = logging.getLogger(__name__)

CACHE_BYTES = 2**30
CACHE_BUNDLES = 1000
_DIGEST = re.compile(r"[0-9a-f]{64}")


class BundleCache:
    def __init__(self, directory: Path, max_bytes: int = CACHE_BYTES) -> None:
        self._directory = directory
        self._max_bytes = max_bytes

    def read(self, digest: str) -> bytes | None:
        """A copy that a crash has cut short counts as absent."""
        if not _DIGEST.fullmatch(digest):
            raise Invalid(f"{digest[:80]!r} is not a SHA-256")
        with suppress(OSError):
            data = (self._directory / digest).read_bytes()
            if sha256(data).hexdigest() == digest:
                (self._directory / digest).touch()
                return data
        return None

    def keep(self, digest: str, data: bytes) -> None:
        if sha256(data).hexdigest() != digest:
            raise Invalid("what the master sent does not match its hash")
        try:
            self._directory.mkdir(0o700, exist_ok=True)
            self._make_room(len(data))
            (self._directory / digest).write_bytes(data)
        except OSError as error:
            log.warning("cannot cache a bundle", extra={"cause": str(error)})

    def _make_room(self, size_bytes: int) -> None:
        """The least lately used give way."""
        kept = [(file.stat(), file) for file in self._directory.iterdir()]
        kept.sort(key=lambda each: each[0].st_mtime_ns, reverse=True)
        for count, (found, file) in enumerate(kept, 1):
            size_bytes += found.st_size
            if size_bytes > self._max_bytes or count >= CACHE_BUNDLES:
                file.unlink(missing_ok=True)


async def download(masters: Masters, digest: str, principal: str) -> bytes | None:
    """Ask the master that the agent is with. None: it may help to try again."""
    address, connection = masters.address, masters.connection
    request, data = GetBundleRequest(bundle=digest, principal=principal), bytearray()
    try:
        async with rpc.open_async_channel(address, connection, pings=True) as channel:
            stub = AgentServiceStub(channel)
            async for piece in stub.GetBundle(request, metadata=rpc.credentials(connection)):
                data += piece.data
                if len(data) > MAX_PACKED_BYTES:
                    raise Invalid(f"it is larger than {MAX_PACKED_BYTES >> 20} MiB")
    except grpc.RpcError as failure:
        error = rpc.translate(failure, address)
        if isinstance(error, Unreachable | TooFast | Unauthenticated):
            return None
        raise error from None
    log.info("fetched a bundle", extra={"bundle": digest, "bytes": len(data)})
    return bytes(data)
