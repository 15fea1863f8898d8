"""The NCCL and gloo transports broadcast to the fleet, and stream to a replica that misses it."""

import asyncio
import contextlib
import time
from datetime import timedelta
from functools import partial

import grpc
import torch
import torch.distributed as dist

from paceline.v1 import refit_pb2 as pb
from refit.delivery import Delivery, Peer
from refit.routing import choose_route
from refit.transports.base import ReceivingHalf, SenderContext, SendingHalf
from refit.transports.broadcaster import ATTEMPTS_PER_VERSION, Broadcaster
from refit.transports.communicator import Communicator
from refit.transports.stream import StreamSender


class CollectiveSender(SendingHalf):
    """Sends each delivery by the route that `choose_route` picks, on NCCL or on gloo."""

    def __init__(self, context: SenderContext, backend: str) -> None:
        self._context, self._backend = context, backend
        self._stream = StreamSender(context)
        self._fleet = Broadcaster(context, backend)
        # Joiners use a separate process group, so they never delay serving replicas.
        self._for_joiners = Broadcaster(context, backend)
        self._joiners: set[Peer] = set()

    def reaches(self, gpu: str) -> bool:
        uses_gloo = self._context.device.type == "cpu" or self._context.settings.transport == "gloo"
        return uses_gloo if self._backend == "gloo" else bool(gpu) and not uses_gloo

    async def send(self, delivery: Delivery) -> pb.Committed:
        peer = delivery.peer
        if peer.version is None:
            self._joiners.add(peer)
        else:
            await self._wait_for_open_broadcast(peer)
        route = choose_route(
            is_joiner=peer.version is None,
            broadcast_is_open=self._fleet.is_open,
            joiners=len(self._joiners),
            joiner_broadcasts_left=ATTEMPTS_PER_VERSION - peer.joiner_broadcasts,
        )
        if route == "broadcast":
            return await self._fleet.send(delivery)
        began = time.monotonic()
        try:
            if route == "joiner_broadcast":
                peer.joiner_broadcasts += 1
                committed = await self._for_joiners.send(delivery)
            else:
                self.forget(peer)
                committed = await self._stream.send(delivery)
        finally:
            self._joiners.discard(peer)
            if not self._joiners:
                self._for_joiners.close()  # This frees its buckets.
        peer.catch_up_seconds = time.monotonic() - began
        return committed

    def expect(self, peer: Peer) -> None:
        self._fleet.expect(peer)

    def forget(self, peer: Peer) -> None:
        self._fleet.forget(peer)

    def close(self) -> None:
        self._fleet.close()
        self._for_joiners.close()

    async def _wait_for_open_broadcast(self, peer: Peer) -> None:
        """Lets a peer that missed a broadcast wait for the next, as long as its last stream took.

        Where steps are quicker than a stream, a peer that always streamed would never catch up.
        """
        patience = min(peer.catch_up_seconds, self._context.settings.timeout)
        peer.catch_up_seconds = 0.0
        if patience and self._fleet.works and not self._fleet.is_open:
            self.expect(peer)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._context.snapshots.wait_for_next()


class CollectiveReceiver(ReceivingHalf):
    """Joins the process group that the sender names, and keeps it for later versions."""

    _communicator: Communicator | None = None

    def open(self, start: pb.Start, context: grpc.aio.ServicerContext) -> Communicator:
        route, source, timeout = start.collective, self._source, self._source.settings.timeout
        if not self._communicator or self._communicator.name != route.group:
            self.close()
            device = self._device if route.backend == "nccl" else torch.device("cpu")
            wait = timedelta(seconds=timeout)
            dial = partial(dist.TCPStore, source.host, route.store_port, timeout=wait)
            self._communicator = Communicator(
                route.group, dial, route.rank, route.size, device, source.local_host, timeout
            )
        return self._communicator

    def announce(self, ready: pb.Ready) -> None:
        if self._communicator and self._communicator.is_alive:
            ready.group = self._communicator.name

    def close(self) -> None:
        if self._communicator:
            self._communicator.abort()
