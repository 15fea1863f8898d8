"""Serves the Refit call on a replica."""

import asyncio
import concurrent.futures
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import torch

from paceline.config.refit import RefitConfig
from paceline.errors import InvalidError, PacelineError, describe
from paceline.net import rpc
from paceline.v1 import refit_pb2 as pb
from refit.plan import Plan
from refit.receiver import FrozenReceiver, Receiver
from refit.transports.base import ReceivingHalf, Source, Transfer
from refit.transports.registry import TRANSPORTS

log = logging.getLogger(__name__)


class RefitService:
    """Takes one sender's offers, one at a time, and hands each payload to the `Receiver`."""

    def __init__(
        self,
        receiver: Receiver,
        device: torch.device,
        on_commit: Callable[[int, float], Awaitable[None]] | None = None,
        frozen: FrozenReceiver | None = None,
    ) -> None:
        """`on_commit` gets each new version, and how long decoding stood still for it.

        If `receiver` takes adapters, `frozen` takes the weights that they adapt.
        """
        self._frozen = frozen
        self._receiver, self._device, self._on_commit = receiver, device, on_commit
        # With one thread, a transfer starts only when the last has let go of the staging buffer.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "refit")
        self._source: Source | None = None
        self._routes: dict[str, ReceivingHalf] = {}
        self._call: asyncio.Task[Any] | None = None

    def follow(self, source: Source | None) -> None:
        """Drops all that was shared with the sender so far, including a transfer under way."""
        self._supersede(None)
        for half in self._routes.values():
            half.close()
        self._source, self._routes = source, {}
        if source:
            self._routes = {t.route: t.receiver(source, self._device) for t in TRANSPORTS.values()}

    async def Refit(self, _: Any, context: grpc.aio.ServicerContext) -> None:
        code = grpc.StatusCode.FAILED_PRECONDITION
        try:
            source, receiver = await self._accept_offer(context)
            code = grpc.StatusCode.ABORTED
            await self._transfer(source, receiver, context)
        except Exception as error:
            log.warning("A refit failed: %s", describe(error))
            code = error.code if isinstance(error, InvalidError) else code
            await context.abort(code, describe(error)[:2000])

    async def _accept_offer(self, context: grpc.aio.ServicerContext) -> tuple[Source, Receiver]:
        async with rpc.deadline(RefitConfig().timeout, "offer"):
            offer = await _next(context, "offer")
        source = self._source
        if not source or offer.incarnation != source.incarnation:
            raise PacelineError("this replica follows another trainer")
        if not (receiver := self._frozen if offer.frozen else self._receiver):
            raise PacelineError("this replica takes no adapters")
        if self._frozen and not offer.frozen and not self._frozen.holds(source.incarnation):
            raise PacelineError("this replica lacks the weights that the adapters belong to")
        # A sender makes one call at a time, so an older one is dead even if nothing said so.
        self._supersede(asyncio.current_task())
        plan = Plan.from_proto(offer.plan)
        base = await self._run(receiver.prepare, plan, source.settings.stage)
        ready = pb.Ready()
        if base and base.incarnation == source.incarnation:
            ready.base = base.number
        for half in self._routes.values():
            half.announce(ready)
        await context.write(pb.RefitResponse(ready=ready))
        return source, receiver

    async def _transfer(
        self, source: Source, receiver: Receiver, context: grpc.aio.ServicerContext
    ) -> None:
        # The sender may first have to see an earlier broadcast through.
        async with rpc.deadline(10 * source.settings.timeout, "start"):
            start = await _next(context, "start")
        what = "the frozen weights" if receiver is self._frozen else f"version {start.version}"
        log.info("Receiving %s by %s", what, start.WhichOneof("route"))
        transfer = self._open(start, context)
        if receiver is self._frozen:
            await self._run(self._receiver.forget_plan)
        try:
            pause = await self._run(receiver.receive, source.incarnation, start, transfer)
        except BaseException:
            transfer.abort()
            raise
        if self._on_commit and receiver is self._receiver:
            await self._on_commit(start.version, pause)
        committed = pb.Committed(checksum=start.checksum, pause_seconds=pause)
        await context.write(pb.RefitResponse(committed=committed))

    def _open(self, start: pb.Start, context: grpc.aio.ServicerContext) -> Transfer:
        if not (route := start.WhichOneof("route")):
            raise InvalidError("the start names no route")
        return self._routes[route].open(start, context)

    def _supersede(self, call: asyncio.Task[Any] | None) -> None:
        if self._call:
            self._call.cancel()
        self._call = call

    def _run(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(function, *arguments))


async def _next(context: grpc.aio.ServicerContext, kind: str) -> Any:
    request = await rpc.read(context)
    if not request.HasField(kind):
        raise InvalidError(f"expected the {kind}")
    return getattr(request, kind)
