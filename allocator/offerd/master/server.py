"""Puts a master together, and takes it apart."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from offerd.connection import FILE_NAME, Connection
from offerd.daemon import tune_garbage_collector
from offerd.master.addresses import Address, advertised, bound_address, listen_on
from offerd.master.config import MasterConfig
from offerd.master.http import serve_http
from offerd.master.output import OutputRelay
from offerd.master.services.agent import AgentService
from offerd.master.services.framework import FrameworkService
from offerd.master.services.guard import TokenGuard
from offerd.master.services.operator import OperatorService
from offerd.master.shell import Shell
from offerd.master.store import open_store
from offerd.rpc import LEAST_PING_INTERVAL_MS, MAX_MESSAGE_BYTES
from offerd.v1 import agent_pb2_grpc, framework_pb2_grpc, operator_pb2_grpc
from offerd.version import VERSION

log = logging.getLogger(__name__)

SERVICES = ("offerd.v1.AgentService", "offerd.v1.FrameworkService", "offerd.v1.OperatorService")
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # Or two masters could share a port, unnoticed.
    ("grpc.http2.bdp_probe", 0),  # Its pings cost more than the small messages that they tune for.
    ("grpc.http2.min_ping_interval_without_data_ms", LEAST_PING_INTERVAL_MS),
    # After a restart, every agent connects at once.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 200_000),
)
_STOP_GRACE_SECONDS = 0.2


@asynccontextmanager
async def serve(config: MasterConfig, data_dir: Path) -> AsyncIterator[Connection]:
    """Run a master for the length of the block. Stopping it leaves tasks running."""
    async with AsyncExitStack() as stack:
        # The ports come first, so that a master that cannot have them leaves no trace.
        probe = stack.enter_context(listen_on("--listen", config.listen, config.insecure))
        http = stack.enter_context(listen_on("--http", config.http, config.insecure))
        store = stack.enter_context(open_store(data_dir))
        shell = Shell(config, store)
        stack.callback(log.info, "master stopped")
        address = bound_address(probe)
        probe.close()  # gRPC binds its own socket, and would not say why it could not.
        await stack.enter_async_context(_serve_grpc(shell, address, store.token))
        await stack.enter_async_context(serve_http(shell, http))
        for peers in (shell.agents, shell.frameworks):
            stack.callback(asyncio.create_task(peers.keep_alive(shell.flush_soon)).cancel)
        tune_garbage_collector()

        connection = Connection(
            masters=(str(advertised(address, config.advertise)),),
            token=store.token,
            http=f"http://{advertised(bound_address(http), config.advertise)}",
        )
        connection.write(data_dir / FILE_NAME)
        facts = {"listen": str(address), "http": connection.http, "epoch": store.epoch}
        log.info("master serving", extra=facts | {"version": VERSION, "gate": config.gate.mode})
        yield connection


@asynccontextmanager
async def _serve_grpc(shell: Shell, address: Address, token: str) -> AsyncIterator[None]:
    server = grpc.aio.server(interceptors=[TokenGuard(token)], options=_OPTIONS)
    relay = OutputRelay(shell)
    agent_pb2_grpc.add_AgentServiceServicer_to_server(AgentService(shell, relay), server)
    framework_pb2_grpc.add_FrameworkServiceServicer_to_server(FrameworkService(shell), server)
    operator_pb2_grpc.add_OperatorServiceServicer_to_server(OperatorService(shell, relay), server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name in ("", *SERVICES):
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    names = [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    server.add_insecure_port(str(address))
    await server.start()
    try:
        yield
    finally:
        shell.stop()
        await server.stop(_STOP_GRACE_SECONDS)
