"""Keeps every receiver on the newest version, each at its own pace."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

import torch

from paceline.config.refit import RefitConfig
from paceline.errors import describe
from paceline.models.weights import Weights
from paceline.v1 import refit_pb2 as pb
from refit.delivery import Delivery, Payload, Peer
from refit.frozen import FrozenSender
from refit.plan import Plan
from refit.routing import choose_transport
from refit.snapshots import OnOwner, Snapshots
from refit.store import LocalSnapshotStore, SnapshotStore
from refit.transports.base import SenderContext
from refit.transports.registry import TRANSPORTS

log = logging.getLogger(__name__)

PATIENCE = 2.0
"""Seconds for which the others wait for a slow receiver."""
MAX_FAILURES_IN_A_ROW = 3


@dataclass
class Report:
    """Records how one version reached the receivers that were serving when it was published."""

    version: int
    began: float
    checksum: str = ""
    seconds: float = 0.0
    pause_seconds: float = 0.0
    bytes: int = 0
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Is set once they all have it, or a newer version has taken its place."""
    awaited: set[Peer] = field(default_factory=set)

    def drop(self, peer: Peer) -> None:
        self.awaited.discard(peer)
        if not self.awaited:
            self.settled.set()


class Sender:
    """Publishes versions of the weights, and runs a task for each peer that delivers them."""

    def __init__(
        self,
        incarnation: str,
        plan: Plan,
        device: torch.device,
        settings: RefitConfig,
        store: SnapshotStore | None = None,
        *,
        frozen: LocalSnapshotStore | None = None,
        is_busy: Callable[[], bool] = lambda: False,
        engine_lock: Callable[[], AbstractAsyncContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """`is_busy` says if the learner is at work. `engine_lock` is held during each delivery.

        If the plan is of adapters, `frozen` has the weights that they adapt.
        """
        self._timeout, self._engine_lock = settings.timeout, engine_lock
        self._offer = pb.Offer(incarnation=incarnation, plan=plan.to_proto())
        # A step changes nearly every fp32 weight, so only 16-bit weights make a small delta.
        is_16_bit = any(entry.dtype.itemsize == 2 for entry in plan.entries)
        store = store or LocalSnapshotStore(plan, device)
        snapshots = Snapshots(store, use_deltas=is_16_bit and settings.delta == "auto")
        context = SenderContext(snapshots, device, settings, PATIENCE, is_busy)
        self._snapshots = snapshots
        self._transports = {name: kind.sender(context) for name, kind in TRANSPORTS.items()}
        self._frozen = frozen and FrozenSender(incarnation, frozen, context)
        self._tasks: dict[Peer, asyncio.Task[None]] = {}
        self._held: dict[Peer, asyncio.Event] = {}
        self.report: Report | None = None
        """The report of the newest version."""

    def choose_transport(self, wanted: str, gpu: str) -> str:
        """Returns the transport for a receiver on `gpu`, or raises if `wanted` cannot reach it."""
        usable = [name for name, transport in self._transports.items() if transport.reaches(gpu)]
        return choose_transport(wanted, usable)

    async def publish(
        self, version: int, weights: Callable[[], Weights], on_owner: OnOwner = asyncio.to_thread
    ) -> Report:
        """Returns once the weights are copied and may change again. Sending goes on after."""
        report = Report(version, began=time.monotonic())
        snapshot = await self._snapshots.take(version, weights, on_owner, PATIENCE)
        report.checksum, report.seconds = snapshot.checksum, time.monotonic() - report.began
        report.awaited = {peer for peer in self._tasks if peer.version is not None}
        report.awaited -= self._held.keys()
        if not report.awaited:
            report.settled.set()
        if self.report:
            self.report.settled.set()
        self.report = report
        return report

    def add(self, peer: Peer) -> None:
        self._tasks[peer] = asyncio.create_task(self._keep_up_to_date(peer))

    def remove(self, peer: Peer) -> None:
        if task := self._tasks.pop(peer, None):
            task.cancel()
        self._transports[peer.transport].forget(peer)
        if self.report:
            self.report.drop(peer)

    @contextlib.contextmanager
    def holding(self, names: Collection[str]) -> Iterator[None]:
        """Keeps these peers, which are up to date, on their version. Nothing waits for them."""
        peers, released = [peer for peer in self._tasks if peer.name in names], asyncio.Event()
        for peer in peers:
            self._held[peer] = released
            self._transports[peer.transport].forget(peer)
        try:
            yield
        finally:
            self._held = {peer: end for peer, end in self._held.items() if end is not released}
            released.set()

    def close(self) -> None:
        for peer in list(self._tasks):
            self.remove(peer)
        for transport in self._transports.values():
            transport.close()

    async def _keep_up_to_date(self, peer: Peer) -> None:
        transport, failures, frozen = self._transports[peer.transport], 0, self._frozen
        while True:
            if released := self._held.get(peer):
                await released.wait()
                continue
            if peer.version == self._snapshots.version:
                transport.expect(peer)
                await self._snapshots.wait_for_next()
                continue
            async with self._engine_lock():
                delivery = None
                try:
                    if frozen:
                        await frozen.deliver(peer)
                        frozen = None
                    delivery = Delivery(peer, self._offer, self._timeout)
                    await delivery.offer()
                    committed = await transport.send(delivery)
                    self._record(peer, delivery.payload, committed)
                    failures = 0
                except Exception as error:
                    if delivery and delivery.is_blameless:
                        continue
                    failures += 1
                    transport.forget(peer)
                    log.warning("The refit of %s failed: %s", peer.name, describe(error))
                    if failures == MAX_FAILURES_IN_A_ROW:
                        peer.on_give_up(describe(error))
                        return
                    await asyncio.sleep(0.25 * failures)
                finally:
                    if delivery:
                        delivery.close()

    def _record(self, peer: Peer, payload: Payload, committed: pb.Committed) -> None:
        peer.version, report = payload.version, self.report
        if report and report.version == peer.version and peer in report.awaited:
            report.seconds = time.monotonic() - report.began
            report.pause_seconds = max(report.pause_seconds, committed.pause_seconds)
            report.bytes = max(report.bytes, sum(payload.sizes.values()))
            report.drop(peer)
        peer.on_commit(peer.version, committed.checksum)
