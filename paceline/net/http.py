"""Runs an ASGI app inside this process's event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from paceline.errors import PacelineError
from paceline.net import address


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are the process's to handle.


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Returns a listening socket and its URL."""
    try:
        listener = address.listen(host, port, backlog=2048)
    except OSError as error:
        wanted = address.join_address(host, port)
        raise PacelineError(f"cannot listen on {wanted}: {error.strerror}") from None
    return listener, f"http://{address.join_address(host, listener.getsockname()[1])}"


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, grace: int, **options: Any
) -> AsyncIterator[None]:
    """Serves `app`, and on exit gives requests `grace` seconds to end. `options` are uvicorn's."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,  # Else X-Forwarded-For lets a caller name another's socket as its own.
        timeout_graceful_shutdown=grace,
        **options,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await running
