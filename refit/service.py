"""The receiving side of the Refit call."""

import asyncio
import concurrent.futures
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import grpc
import torch
import torch.distributed as dist

from paceline.config.schema import RefitConfig
from paceline.errors import InvalidError, PacelineError, describe
from paceline.net import rpc
from paceline.v1 import refit_pb2 as pb
from refit.plan import Plan
from refit.receiver import Receiver
from refit.transports.base import Transport
from refit.transports.collective import Communicator
from refit.transports.ipc import Ipc, Mappings
from refit.transports.stream import Stream

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The one sender whose offers are taken."""

    incarnation: str
    host: str
    local_host: str
    """This machine's address, as the sender and other receivers reach it."""
    settings: RefitConfig


class RefitService:
    def __init__(
        self,
        receiver: Receiver,
        device: torch.device,
        on_commit: Callable[[int, float], Awaitable[None]] | None = None,
    ) -> None:
        """`on_commit` gets each new version, and how long decoding stood still for it."""
        self._receiver, self._device, self._on_commit = receiver, device, on_commit
        # One thread, so a transfer starts only when the one before has let go of the stage.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "refit")
        self._source: Source | None = None
        self._group: Communicator | None = None
        self._mappings = Mappings(device)
        self._call: asyncio.Task[Any] | None = None

    def follow(self, source: Source | None) -> None:
        """Drops all that was shared with the sender so far, including a transfer under way."""
        self._supersede(None)
        if self._group:
            self._group.abort()
        self._source, self._group, self._mappings = source, None, Mappings(self._device)

    async def Refit(self, _: Any, context: grpc.aio.ServicerContext) -> None:
        code = grpc.StatusCode.FAILED_PRECONDITION
        try:
            source = await self._accept_offer(context)
            code = grpc.StatusCode.ABORTED
            await self._transfer(source, context)
        except Exception as error:
            log.warning("A refit failed: %s", describe(error))
            code = error.code if isinstance(error, InvalidError) else code
            await context.abort(code, describe(error)[:2000])

    async def _accept_offer(self, context: grpc.aio.ServicerContext) -> Source:
        async with rpc.deadline(RefitConfig().timeout, "offer"):
            offer = await _next(context, "offer")
        if not (source := self._source) or offer.incarnation != source.incarnation:
            raise PacelineError("this replica follows another trainer")
        # A sender makes one call at a time, so an older one is dead even if nothing said so.
        self._supersede(asyncio.current_task())
        plan = Plan.from_proto(offer.plan)
        base = await self._run(self._receiver.prepare, plan, source.settings.stage)
        ready = pb.Ready(
            base=base.number if base and base.incarnation == source.incarnation else None,
            group=self._group.name if self._group and self._group.is_alive else "",
        )
        await context.write(pb.RefitResponse(ready=ready))
        return source

    async def _transfer(self, source: Source, context: grpc.aio.ServicerContext) -> None:
        # The sender may first have to see an earlier broadcast through.
        async with rpc.deadline(10 * source.settings.timeout, "start"):
            start = await _next(context, "start")
        log.info("Receiving version %d by %s", start.version, start.WhichOneof("route"))
        transport = self._open(source, start, context)
        try:
            pause = await self._run(self._receiver.receive, source.incarnation, start, transport)
        except BaseException:
            transport.abort()
            raise
        if self._on_commit:
            await self._on_commit(start.version, pause)
        committed = pb.Committed(checksum=start.checksum, pause_seconds=pause)
        await context.write(pb.RefitResponse(committed=committed))

    def _open(self, source: Source, start: pb.Start, context: Any) -> Transport:
        timeout = source.settings.timeout
        if start.HasField("ipc"):
            return Ipc(start.ipc, self._mappings)
        if start.HasField("stream"):

            async def read() -> bytes:
                return (await rpc.read(context)).chunk

            return Stream(read, timeout)
        if not start.HasField("collective"):
            raise InvalidError("the start names no route")
        route = start.collective
        if not self._group or self._group.name != route.group:
            if self._group:
                self._group.abort()
            self._group = Communicator(
                route.group,
                lambda: dist.TCPStore(
                    source.host, route.store_port, timeout=timedelta(seconds=timeout)
                ),
                route.rank,
                route.size,
                self._device if route.backend == "nccl" else torch.device("cpu"),
                source.local_host,
                timeout,
            )
        return self._group

    def _supersede(self, call: asyncio.Task[Any] | None) -> None:
        if self._call:
            self._call.cancel()
        self._call = call

    def _run(self, function: Any, *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(function, *arguments))


async def _next(context: grpc.aio.ServicerContext, kind: str) -> Any:
    request = await rpc.read(context)
    if not request.HasField(kind):
        raise InvalidError(f"expected the {kind}")
    return getattr(request, kind)
