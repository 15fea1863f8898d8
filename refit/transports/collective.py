"""The NCCL and gloo transports broadcast to the fleet, and stream to a replica that misses it."""

import asyncio
import contextlib
import time

import grpc

from paceline.v1 import refit_pb2 as pb
from refit.communicator import Communicator, Group
from refit.delivery import Delivery, Peer
from refit.routing import choose_route
from refit.transports.base import ReceivingHalf, SenderContext, SendingHalf
from refit.transports.broadcaster import ATTEMPTS_PER_VERSION, Broadcaster
from refit.transports.stream import StreamSender


class CollectiveSender(SendingHalf):
    """Sends each delivery by the route that `choose_route` picks, on NCCL or on gloo."""

    def __init__(self, context: SenderContext, backend: str) -> None:
        self._context, self._backend = context, backend
        self._stream = StreamSender(context)
        self._fleet = Broadcaster(context, backend)
        # Those that catch up use separate process groups, so they never delay serving replicas.
        self._side = Broadcaster(context, backend)
        self._catching_up: set[Peer] = set()

    def reaches(self, gpu: str) -> bool:
        uses_gloo = self._context.device.type == "cpu" or self._context.settings.transport == "gloo"
        return uses_gloo if self._backend == "gloo" else bool(gpu) and not uses_gloo

    async def send(self, delivery: Delivery) -> pb.Committed:
        peer = delivery.peer
        if peer.version is not None:
            await self._wait_for_open_broadcast(peer)
        route = choose_route(
            is_joiner=peer.version is None,
            broadcast_is_open=self._fleet.is_open,
            is_split=len(self._context.snapshots.store.parts) > 1,
            catching_up=len(self._catching_up) + 1,
            side_broadcasts_left=self._fleet.works * (ATTEMPTS_PER_VERSION - peer.side_broadcasts),
        )
        if route == "broadcast":
            return await self._fleet.send(delivery)
        began = time.monotonic()
        self.forget(peer)
        self._catching_up.add(peer)
        try:
            if route == "side_broadcast":
                peer.side_broadcasts += 1
                committed = await self._side.send(delivery)
            else:
                committed = await self._stream.send(delivery)
        finally:
            self._catching_up.discard(peer)
            if not self._catching_up:
                self._side.close()  # This frees its process groups.
        peer.catch_up_seconds, peer.side_broadcasts = time.monotonic() - began, 0
        return committed

    def expect(self, peer: Peer) -> None:
        self._fleet.expect(peer)

    def forget(self, peer: Peer) -> None:
        self._fleet.forget(peer)

    def close(self) -> None:
        self._fleet.close()
        self._side.close()

    async def _wait_for_open_broadcast(self, peer: Peer) -> None:
        """Lets a peer that missed a broadcast wait for the next, as long as it took to catch up.

        Where steps are quicker than that, it would otherwise never enter the fleet's broadcast.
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
        route, host, timeout = start.collective, self._source.host, self._source.settings.timeout
        if not self._communicator or self._communicator.group.name != route.group:
            self.close()
            group = Group(
                route.group, route.backend, host, route.store_port, route.rank, route.size, timeout
            )
            self._communicator = Communicator(group, self._device)
        return self._communicator

    def announce(self, ready: pb.Ready) -> None:
        if self._communicator and self._communicator.is_alive:
            ready.group = self._communicator.group.name

    def close(self) -> None:
        if self._communicator:
            self._communicator.abort()
