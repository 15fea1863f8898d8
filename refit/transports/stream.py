"""Chunks on the refit call itself. It needs no group, so it suits joiners and far replicas."""

import asyncio
import concurrent.futures
import time
from collections.abc import Awaitable, Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.torch_utils.devices import side_stream
from refit.transports.base import ByteSource, bucket_sizes

CHUNK_SIZE = 512 << 10  # From 2 MiB up, gRPC is half as fast.
_GULP_SIZE = 64 * CHUNK_SIZE
_BURST_SECONDS, _PAUSE_SECONDS = 0.02, 0.08

Write = Callable[[bytes], Awaitable[None]]


async def send(payload: ByteSource, write: Write) -> None:
    # Several chunks are fetched at once, as each fetch waits for a busy GPU or another rank.
    blocks = map(_to_host, payload.split(_GULP_SIZE))
    while (data := await asyncio.to_thread(next, blocks, None)) is not None:
        for chunk in data.split(CHUNK_SIZE):
            await write(chunk.numpy().tobytes())


def throttled(write: Write, is_busy: Callable[[], bool]) -> Write:
    """Streaming keeps the interpreter from the learner, so a busy one gets most of the time."""
    began = time.monotonic()

    async def paced(chunk: bytes) -> None:
        nonlocal began
        await write(chunk)
        if time.monotonic() - began > _BURST_SECONDS:
            until = time.monotonic() + _PAUSE_SECONDS
            while is_busy() and time.monotonic() < until:
                await asyncio.sleep(_BURST_SECONDS / 2)
            began = time.monotonic()

    return paced


def _to_host(data: Tensor) -> Tensor:
    with side_stream(data.device, "stream"):
        return data.cpu()


class Stream:
    """Lets the receiving thread pull chunks from the event loop, one ahead."""

    def __init__(self, read: Callable[[], Awaitable[bytes]], timeout: float) -> None:
        self._read, self._timeout = read, timeout
        self._loop = asyncio.get_running_loop()
        self._aborted: concurrent.futures.Future[bytes] = concurrent.futures.Future()

    def buckets(self, size: int, bucket_size: int) -> Iterator[Tensor]:
        buffer, chunks, rest = np.empty(min(size, bucket_size), np.uint8), self._chunks(size), b""
        for length in bucket_sizes(size, bucket_size):
            filled = 0
            while filled < length:
                chunk = memoryview(rest or next(chunks))
                piece, rest = chunk[: length - filled], chunk[length - filled :]  # type: ignore[assignment]
                buffer[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
                filled += len(piece)
            yield torch.from_numpy(buffer[:length])

    def abort(self) -> None:
        if not self._aborted.done():
            self._aborted.set_exception(PacelineError("the stream was aborted"))

    def _chunks(self, size: int) -> Iterator[bytes]:
        coming = self._fetch()
        while size > 0:
            either = [self._aborted, coming]
            concurrent.futures.wait(either, self._timeout, concurrent.futures.FIRST_COMPLETED)
            if not any(future.done() for future in either):
                coming.cancel()
                raise PacelineError(f"no chunk within {self._timeout:g} s")
            chunk = (self._aborted if self._aborted.done() else coming).result()
            if not 0 < len(chunk) <= size:
                raise PacelineError("a chunk is empty, or runs past the payload")
            size -= len(chunk)
            if size:
                coming = self._fetch()
            yield chunk

    def _fetch(self) -> concurrent.futures.Future[bytes]:
        async def read() -> bytes:
            return await self._read()

        return asyncio.run_coroutine_threadsafe(read(), self._loop)
