"""The master's HTTP port."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, disable_created_metrics, generate_latest

from offerd.errors import Unauthenticated, Unreachable
from offerd.master.access.records import Kind
from offerd.master.access.tls import Tls
from offerd.master.office import Office

OPEN_ROUTES = frozenset({"/healthz", "/metrics"})  # The second, unless `metrics.token` is set.
_OFFICE = web.AppKey("office", Office)


def make_app(office: Office) -> web.Application:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    app = web.Application(middlewares=[_doorman])
    app[_OFFICE] = office
    app.add_routes([web.get("/metrics", _metrics), web.get("/healthz", _health)])
    return app


@asynccontextmanager
async def serve_http(
    office: Office, listener: socket.socket, tls: Tls | None
) -> AsyncIterator[None]:
    runner = web.AppRunner(make_app(office), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, ssl_context=tls.for_http if tls else None).start()
        yield
    finally:
        await runner.cleanup()


@web.middleware
async def _doorman(request: web.Request, handler: Handler) -> web.StreamResponse:
    office = request.app[_OFFICE]
    is_open = request.path in OPEN_ROUTES - ({"/metrics"} if office.config.metrics.token else set())
    try:
        if not is_open:
            _check_token(office, request.headers.get("Authorization", ""))
        return await handler(request)
    except Unauthenticated as error:
        raise web.HTTPUnauthorized(
            text=f"{error}\n", headers={"WWW-Authenticate": "Bearer"}
        ) from None
    except Unreachable as error:
        raise web.HTTPServiceUnavailable(text=f"{error}\n") from None


def _check_token(office: Office, header: str) -> None:
    if not header.startswith("Bearer "):
        raise Unauthenticated("send the header 'Authorization: Bearer TOKEN'")
    if office.shell.registry.identify(header.removeprefix("Bearer ")).kind is Kind.AGENT:
        raise web.HTTPForbidden(text="an agent's token is good for nothing here\n")


async def _metrics(request: web.Request) -> web.Response:
    office = request.app[_OFFICE]
    with suppress(Unreachable):  # Then the metrics say that it does not lead.
        await office.shell.catch_up()
    body = generate_latest(office.metrics.registry)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _health(request: web.Request) -> web.Response:
    """A standby is healthy while there is a leader."""
    try:
        await request.app[_OFFICE].shell.committed()
    except Unreachable as refusal:
        if not refusal.leader:
            raise
        return web.Response(text="standby\n")
    return web.Response(text="ok\n")
