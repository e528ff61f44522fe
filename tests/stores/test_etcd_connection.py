"""Calls to etcd, with a stand-in for the network or for etcd."""

import asyncio
from contextlib import closing, suppress

from aetcd import rpc

from offerd.master.config import EtcdSettings
from offerd.master.stores.etcd import connection
from tests.live import PATIENCE_SECONDS


async def test_a_connection_that_goes_silent_is_replaced(etcd, monkeypatch):
    sooner = [(key, 500 if "keepalive_time_" in key else ms) for key, ms in connection._OPTIONS]
    monkeypatch.setattr(connection, "_OPTIONS", tuple(sooner))
    relayed = set()

    async def pump(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                if writer in relayed:
                    writer.write(data)

    async def relay(reader, writer):
        host, port = etcd.endpoints[0].removeprefix("http://").split(":")
        far_reader, far_writer = await asyncio.open_connection(host, port)
        relayed.update((writer, far_writer))
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async def insist(client):
        while True:
            with suppress(connection.NoAnswer):
                return await client.call("Range", rpc.RangeRequest(key=b"absent"))
            await asyncio.sleep(0.01)

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        settings = EtcdSettings(endpoints=[f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"])
        async with connection.connect(settings) as client:
            await insist(client)
            relayed.clear()
            assert not (await asyncio.wait_for(insist(client), PATIENCE_SECONDS / 4)).kvs
