"""Provides deadlines, and reads and writes that raise the status that ended a gRPC call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc

from paceline.errors import PacelineError, Stopped

T = TypeVar("T")

PROTOCOL = 3
"""It goes up whenever a trainer and a replica of different releases could not work together."""

CALL_FAILURES = grpc.aio.AioRpcError, grpc.aio.UsageError, PacelineError
"""A peer may be evicted at any moment. That cancels its calls, and closes its channel to more."""


@asynccontextmanager
async def deadline(seconds: float, awaited: str) -> AsyncIterator[None]:
    """Works as `asyncio.timeout`, with an error that says what did not come."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise PacelineError(f"no {awaited} within {seconds:g} s") from None


async def unless_stopped(stop: asyncio.Event, work: Coroutine[Any, Any, T]) -> T:
    """Raises Stopped, and cancels the work, if `stop` comes first."""
    task, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopping.cancel()
        is_cut_short = task.cancel()
    if is_cut_short:
        raise Stopped
    return task.result()


async def answer(call: Awaitable[T]) -> T:
    """Awaits a call. grpc.aio reports a cancelled one as if the waiting task were cancelled."""
    try:
        return await call
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise PacelineError("the call was cancelled") from None


async def read(stream: Any) -> Any:
    """Returns the next message of a call or a servicer context, or raises at the stream's end."""
    if (message := await answer(stream.read())) is grpc.aio.EOF:
        raise PacelineError("the other side ended the call")
    return message


async def write(call: Any, message: Any) -> None:
    """Writes to a client call. If the call is over, raises the status that ended it."""
    try:
        await call.write(message)
    except (asyncio.InvalidStateError, asyncio.CancelledError, grpc.aio.AioRpcError):
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        status = await call.code(), grpc.aio.Metadata(), grpc.aio.Metadata(), await call.details()
        raise grpc.aio.AioRpcError(*status) from None
