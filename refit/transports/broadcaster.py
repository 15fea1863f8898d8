"""Gathers the receivers that are ready into one broadcast, and keeps their process group."""

import asyncio
import functools
import logging
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed

from paceline.distributed.nccl import host_store
from paceline.errors import PacelineError, describe
from paceline.v1 import refit_pb2 as pb
from refit.communicator import Group
from refit.delivery import Delivery, Payload, Peer
from refit.plan import Part
from refit.transports.base import SenderContext

log = logging.getLogger(__name__)

ATTEMPTS_PER_VERSION = 2
MAX_FAILURES_IN_A_ROW = 6


class Broadcaster:
    """Runs one broadcast at a time. Each first waits a while for the peers that it expects."""

    def __init__(self, context: SenderContext, backend: str) -> None:
        self._context, self._snapshots, self._backend = context, context.snapshots, backend
        self._lock = asyncio.Lock()
        self._expected: set[Peer] = set()
        self._arrived: list[Delivery] = []
        self._changed = asyncio.Event()
        self._gathering: asyncio.Task[None] | None = None
        """The broadcast that a receiver can still enter."""
        self._group: Group | None = None
        self._rendezvous: object = None
        self._ranks: dict[str, int] = {}
        self._version, self._may_retry = -1, False
        self._attempts = self._failures_in_a_row = 0

    @property
    def works(self) -> bool:
        return self._failures_in_a_row < MAX_FAILURES_IN_A_ROW

    @property
    def is_open(self) -> bool:
        """Whether a receiver that comes now can still get the newest version by broadcast."""
        is_unsent = (self._snapshots.version or 0) > self._version
        return self.works and (bool(self._gathering) or is_unsent or self._may_retry)

    def expect(self, peer: Peer) -> None:
        self._expected.add(peer)
        self._changed.set()

    def forget(self, peer: Peer) -> None:
        self._expected.discard(peer)
        self._changed.set()

    async def send(self, delivery: Delivery) -> pb.Committed:
        if not self._gathering:
            self._gathering = asyncio.create_task(self._broadcast(delivery.peer.local_host))
            self._gathering.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._arrived.append(delivery)
        self._changed.set()
        await asyncio.shield(self._gathering)
        return await delivery.committed()

    def close(self) -> None:
        if self._group:
            self._snapshots.store.abort(self._group.name)
        self._group = self._rendezvous = None

    async def _broadcast(self, host: str) -> None:
        async with self._lock:
            await self._wait_for_expected()
            members = [delivery for delivery in self._arrived if delivery.is_open]
            self._gathering, self._arrived = None, []
            if not members:
                raise PacelineError("every receiver has left")
            # A CPU encodes a delta more slowly than NCCL sends the whole version.
            allow_delta = self._backend != "nccl" or self._snapshots.store.home.type != "cpu"
            await self._attempt(members, await self._snapshots.payload(members, allow_delta), host)

    async def _wait_for_expected(self) -> None:
        try:
            async with asyncio.timeout(self._context.patience):
                while self._missing():
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            if late := self._missing():
                names = ", ".join(sorted(peer.name for peer in late))
                log.info("The broadcast goes ahead without %s", names)
                self._expected -= late

    def _missing(self) -> set[Peer]:
        behind = {peer for peer in self._expected if peer.version != self._snapshots.version}
        return behind - {delivery.peer for delivery in self._arrived}

    async def _attempt(self, members: list[Delivery], payload: Payload, host: str) -> None:
        if payload.version > self._version:
            self._version, self._attempts = payload.version, 0
        self._attempts += 1
        self._may_retry = False
        group = self._group_for(members, host)
        causes: list[str] = []

        def fail(cause: str) -> None:
            """Cancels every member, as they may wait for bytes that pass through the failed one."""
            if not causes:
                causes.append(cause)
                if self._group is group:
                    self.close()
                for delivery in members:
                    delivery.cancel_without_blame()
                self._note_failure(cause)

        def watch(name: str, outcome: asyncio.Future[pb.RefitResponse]) -> None:
            if error := TimeoutError("no commit") if outcome.cancelled() else outcome.exception():
                fail(f"{name}: {describe(error)}")
            else:
                self._failures_in_a_row = 0

        for delivery in members:
            delivery.outcome.add_done_callback(functools.partial(watch, delivery.peer.name))
        try:
            await asyncio.gather(
                *(d.start(payload, collective=self._route(group, d)) for d in members)
            )
            await asyncio.to_thread(self._send, payload, group)
        except Exception as error:
            fail(describe(error))
            raise PacelineError(f"the broadcast failed: {causes[0]}") from None

    def _send(self, payload: Payload, group: Group) -> None:
        """Sends all shares at once, and each share's parts in turn.

        So a rank of the trainer starts a broadcast only when its receivers wait for no other rank.
        It then ends whatever the trainer's own collectives do, and cannot deadlock with them.
        """
        store = self._snapshots.store

        def send_share(parts: list[Part]) -> None:
            for part in parts:
                store.send(payload.slot, payload.base_slot, part, group)

        threads = ThreadPoolExecutor(len(payload.shares), "broadcast")
        sends = [threads.submit(send_share, parts) for parts in payload.shares]
        threads.shutdown(wait=False)  # After an error, the abort ends the others.
        for send in as_completed(sends):
            send.result()

    def _note_failure(self, cause: str) -> None:
        self._may_retry = self._attempts < ATTEMPTS_PER_VERSION
        self._failures_in_a_row += 1
        log.warning("A broadcast was aborted and will be sent again: %s", cause)
        if self._failures_in_a_row == MAX_FAILURES_IN_A_ROW:
            log.warning("Broadcasts keep failing, so weights go over gRPC from now on")

    def _group_for(self, members: list[Delivery], host: str) -> Group:
        """Returns the last group if it has just these members, or else a new one."""
        group, names = self._group, sorted(delivery.peer.name for delivery in members)
        if (
            group
            and names == list(self._ranks)
            and all(d.ready.group == group.name for d in members)
        ):
            return group
        self.close()
        name, timeout = f"refit-{uuid.uuid4().hex[:8]}", self._context.settings.timeout
        log.info("Forming the group %s with %s", name, ", ".join(names))
        self._rendezvous = rendezvous = host_store(host, timeout)
        self._ranks = {name: rank for rank, name in enumerate(names, 1)}
        self._group = Group(name, self._backend, host, rendezvous.port, 0, len(names) + 1, timeout)
        return self._group

    def _route(self, group: Group, delivery: Delivery) -> pb.CollectiveRoute:
        return pb.CollectiveRoute(
            group=group.name,
            backend=group.backend,
            store_port=group.port,
            rank=self._ranks[delivery.peer.name],
            size=group.size,
        )
