"""Decides in interceptors who may call a gRPC server. Health is open to all."""

import contextlib
import inspect
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import unquote

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health

from paceline.net.address import split_address
from paceline.net.auth import Credentials
from paceline.net.patches import KINDS_OF_CALL
from paceline.net.peers import is_own_user


class TokenGuard(grpc.aio.ServerInterceptor):
    """Refuses any call without the token, before its request is read."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "")
        if self._credentials.admits(given) or _is_health(details):
            return await continuation(details)

        async def refuse(_: Any, context: ServicerContext) -> None:
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED,
                f"the token is {'wrong' if given else 'missing'}: "
                "PACELINE_TOKEN must be the same on both sides",
            )

        return grpc.stream_stream_rpc_method_handler(refuse)


class UserGuard(grpc.aio.ServerInterceptor):
    """Refuses any call from another OS user. Only a handler learns the peer, so it wraps each."""

    def __init__(self) -> None:
        self._addresses: list[tuple[str, int]] = []

    def listens_on(self, host: str, port: int) -> None:
        # gRPC binds both for this name, whatever the hosts file says.
        hosts = ["127.0.0.1", "::1"] if host == "localhost" else [host]
        self._addresses = [(own, port) for own in hosts]

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        handler = await continuation(details)
        if handler is None or _is_health(details):
            return handler
        kind = next(kind for kind in KINDS_OF_CALL if getattr(handler, kind))
        method = getattr(handler, kind)

        async def answer(request: Any, context: ServicerContext) -> Any:
            await self._check(context)
            return await method(request, context)

        async def stream(request: Any, context: ServicerContext) -> AsyncIterator[Any]:
            await self._check(context)
            async with contextlib.aclosing(method(request, context)) as responses:
                async for response in responses:
                    yield response

        return handler._replace(**{kind: stream if inspect.isasyncgenfunction(method) else answer})

    async def _check(self, context: ServicerContext) -> None:
        with contextlib.suppress(ValueError):
            peer = split_address(unquote(context.peer()).partition(":")[2])
            if any(is_own_user(peer, own) for own in self._addresses):
                return
        await context.abort(
            grpc.StatusCode.UNAUTHENTICATED,
            "with no token, only the OS user who started this service may call it: "
            "to admit others, set the same PACELINE_TOKEN on both sides",
        )


def _is_health(details: Any) -> bool:
    return details.method.startswith(f"/{health.SERVICE_NAME}/")
