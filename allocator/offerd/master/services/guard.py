"""What every call passes through: the token on its way in, and errors on their way out."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

import grpc

from offerd.errors import OfferdError
from offerd.rpc import FROM_MASTER, STATUS_CODES

Context = grpc.aio.ServicerContext[Any, Any]


class TokenGuard(grpc.aio.ServerInterceptor):
    """The master runs commands on request, so it wants the token even on loopback."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if hmac.compare_digest(given.encode(), self._expected):
            return await continuation(handler_call_details)
        return _WRONG_TOKEN if given else _NO_TOKEN


def _refusal(message: str) -> Any:
    async def refuse(_: object, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

    return grpc.stream_stream_rpc_method_handler(refuse)  # On the wire, every call is of this kind.


_NO_TOKEN = _refusal("send the header 'authorization: Bearer TOKEN'; connection.toml has the token")
_WRONG_TOKEN = _refusal("the master does not accept this token; use its current connection.toml")
_MAX_DETAILS = 1000  # They travel in a header, and may quote what the caller sent.


def rpc(method: Callable[[Any, Any, Context], Awaitable[Any]]) -> Any:
    """Mark a service's method, and give the caller each `OfferdError` as a status."""

    @wraps(method)
    async def guarded(self: object, request: object, context: Context) -> Any:
        try:
            return await method(self, request, context)
        except OfferdError as error:
            code = STATUS_CODES.get(type(error), grpc.StatusCode.FAILED_PRECONDITION)
            await context.abort(code, str(error)[:_MAX_DETAILS], ((FROM_MASTER, "1"),))
        except (grpc.aio.InternalError, asyncio.InvalidStateError):
            return None  # The caller has gone.

    return guarded
