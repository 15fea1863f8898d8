"""The gRPC transport sends chunks on the Refit call. It suits joiners, as it needs no group."""

import asyncio
import concurrent.futures
import functools
import time
from collections.abc import AsyncIterator, Iterator, Sequence

import grpc
import numpy as np
import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.net import rpc
from paceline.v1 import refit_pb2 as pb
from refit.delivery import Delivery, Payload
from refit.plan import bucket_sizes
from refit.transports.base import ReceivingHalf, SenderContext, SendingHalf

CHUNK_SIZE = 512 << 10  # From 2 MiB up, gRPC is half as fast.
_BLOCK_SIZE = 64 * CHUNK_SIZE
_BURST_SECONDS, _PAUSE_SECONDS = 0.02, 0.08


class StreamSender(SendingHalf):
    """Writes a payload to one peer in chunks, on the Refit call itself."""

    def __init__(self, context: SenderContext) -> None:
        self._context = context

    def reaches(self, gpu: str) -> bool:
        return True

    async def send(self, delivery: Delivery) -> pb.Committed:
        payload = await self._context.snapshots.payload([delivery])
        await delivery.start(payload, stream=pb.StreamRoute())
        burst_end = time.monotonic() + _BURST_SECONDS
        async for chunk in self._chunks(payload):
            await delivery.chunk(chunk)
            if delivery.peer.version is None and time.monotonic() > burst_end:
                await self._yield_to_learner()
                burst_end = time.monotonic() + _BURST_SECONDS
        return await delivery.committed()

    async def _chunks(self, payload: Payload) -> AsyncIterator[bytes]:
        """Fetches several chunks at once, as each fetch waits for a busy GPU or another rank."""
        read = functools.partial(
            self._context.snapshots.store.read, payload.slot, payload.base_slot
        )
        for part, size in payload.sizes.items():
            for start in range(0, size, _BLOCK_SIZE):
                block = await asyncio.to_thread(read, part, start, start + _BLOCK_SIZE)
                for offset in range(0, len(block), CHUNK_SIZE):
                    yield block[offset : offset + CHUNK_SIZE].tobytes()

    async def _yield_to_learner(self) -> None:
        """Pauses a joiner's stream while the learner is busy, as the two contend for the GIL."""
        until = time.monotonic() + _PAUSE_SECONDS
        while self._context.learner_is_busy() and time.monotonic() < until:
            await asyncio.sleep(_BURST_SECONDS / 2)


class StreamReceiver(ReceivingHalf):
    def open(self, start: pb.Start, context: grpc.aio.ServicerContext) -> "_StreamTransfer":
        return _StreamTransfer(context, self._source.settings.timeout)


class _StreamTransfer:
    """Lets the receiving thread pull chunks from the event loop, one ahead."""

    def __init__(self, context: grpc.aio.ServicerContext, timeout: float) -> None:
        self._context, self._timeout = context, timeout
        self._loop = asyncio.get_running_loop()
        self._aborted = concurrent.futures.Future[pb.RefitRequest]()

    def buckets(self, share: int, parts: Sequence[int], bucket_size: int) -> Iterator[Tensor]:
        size = sum(parts)
        buffer = np.empty(min(size, bucket_size), np.uint8)
        chunks, rest = self._chunks(size), memoryview(b"")
        for length in bucket_sizes(size, bucket_size):
            filled = 0
            while filled < length:
                chunk = memoryview(rest or next(chunks))
                piece, rest = chunk[: length - filled], chunk[length - filled :]
                buffer[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
                filled += len(piece)
            yield torch.from_numpy(buffer[:length])

    def abort(self) -> None:
        if not self._aborted.done():
            self._aborted.set_exception(PacelineError("the stream was aborted"))

    def _chunks(self, size: int) -> Iterator[bytes]:
        prefetch = self._fetch()
        while size > 0:
            either = [self._aborted, prefetch]
            concurrent.futures.wait(either, self._timeout, concurrent.futures.FIRST_COMPLETED)
            if not any(future.done() for future in either):
                prefetch.cancel()
                raise PacelineError(f"no chunk within {self._timeout:g} s")
            chunk = (self._aborted if self._aborted.done() else prefetch).result().chunk
            if not 0 < len(chunk) <= size:
                raise PacelineError("a chunk is empty, or runs past the payload")
            size -= len(chunk)
            if size:
                prefetch = self._fetch()
            yield chunk

    def _fetch(self) -> concurrent.futures.Future[pb.RefitRequest]:
        return asyncio.run_coroutine_threadsafe(rpc.read(self._context), self._loop)
