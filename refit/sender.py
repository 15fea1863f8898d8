"""Keeps every receiver on the newest version, each at its own pace."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from paceline.config.schema import RefitConfig
from paceline.errors import PacelineError, describe
from paceline.models.weights import Weights
from paceline.v1 import refit_pb2 as pb
from refit.broadcaster import ATTEMPTS_PER_VERSION, Broadcaster
from refit.delivery import Delivery
from refit.plan import Plan
from refit.snapshots import OnOwner, Payload, Snapshots
from refit.store import LocalSnapshotStore, SnapshotStore
from refit.transports import stream

log = logging.getLogger(__name__)

Route = Literal["nccl", "gloo", "ipc", "grpc"]

PATIENCE = 2.0
"""Seconds for which the others wait for a slow receiver."""
MAX_FAILURES_IN_A_ROW = 3
MAX_STREAMING_JOINERS = 4
"""Each stream sends the whole model from this process, so further joiners share broadcasts."""
_SLOWEST_LOAD = 100e6
"""Bytes a second. A receiver is silent while it verifies and loads, so it gets that long more."""


@dataclass(eq=False)
class Peer:
    name: str
    stub: Any
    route: Route
    local_host: str
    """This machine's address, as the receiver reaches it."""
    on_commit: Callable[[int, str], None]
    """Gets the version and its checksum."""
    on_give_up: Callable[[str], None]
    version: int | None = None
    is_late: bool = True
    """It is busy with a transfer of its own, so no broadcast waits for it."""
    shared_attempts: int = ATTEMPTS_PER_VERSION
    """Left to it, at joining by a broadcast. Nobody can tell whose fault a failed one is."""
    stream_seconds: float = 0.0
    """How long its last transfer took, if that was apart from the fleet's."""


@dataclass
class Report:
    """One version's way to the receivers that were serving when it was published."""

    version: int
    began: float
    checksum: str = ""
    seconds: float = 0.0
    pause_seconds: float = 0.0
    bytes: int = 0
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """They all have it, or a newer version has taken its place."""
    awaited: set[Peer] = field(default_factory=set)

    def drop(self, peer: Peer) -> None:
        self.awaited.discard(peer)
        if not self.awaited:
            self.settled.set()


class Sender:
    def __init__(
        self,
        incarnation: str,
        plan: Plan,
        device: torch.device,
        settings: RefitConfig,
        store: SnapshotStore | None = None,
        *,
        is_busy: Callable[[], bool] = lambda: False,
        engine_lock: Callable[[], AbstractAsyncContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._plan, self._device, self._settings = plan, device, settings
        self._store = store or LocalSnapshotStore(plan, device)
        self._offer = pb.Offer(incarnation=incarnation, plan=plan.to_proto())
        self._snapshots = Snapshots(self._store)
        self._followers: dict[Peer, asyncio.Task[None]] = {}
        self._published = asyncio.Event()
        self.report: Report | None = None
        """Of the newest version."""
        self._is_busy = is_busy
        """Whether the owner of the weights is at work. A joiner's stream gives way to it."""
        self._engine_lock = engine_lock
        """Is held while a receiver needs its GPU."""
        broadcaster = functools.partial(
            Broadcaster,
            device=torch.device("cpu") if settings.transport == "gloo" else device,
            bucket_size=plan.bucket_size,
            timeout=settings.timeout,
            patience=PATIENCE,
            on_late=self._mark_late,
            payload=lambda members: self._payload(members, self._collective),
        )
        self._broadcaster = broadcaster(awaited=self._expected_at_broadcast)
        # Apart, as none that serves may wait for them.
        self._for_joiners = broadcaster(awaited=set)
        self._joining: set[Peer] = set()

    @property
    def _collective(self) -> Route:
        return (
            "gloo" if self._device.type == "cpu" or self._settings.transport == "gloo" else "nccl"
        )

    def choose_route(self, wanted: str, gpu: str) -> Route:
        """For a receiver on `gpu`. Raises if it wants a transport that cannot reach it."""
        possible: dict[Route, bool] = {
            "ipc": bool(gpu) and gpu == self._store.gpu,
            "nccl": bool(gpu) and self._collective == "nccl",
            "gloo": self._collective == "gloo",
            "grpc": True,
        }
        usable = [route for route in possible if possible[route]]
        if chosen := next((route for route in usable if wanted in ("auto", route)), None):
            return chosen
        raise PacelineError(f"the {wanted} transport cannot reach it; {' or '.join(usable)} can")

    async def publish(
        self, version: int, weights: Callable[[], Weights], on_owner: OnOwner = asyncio.to_thread
    ) -> Report:
        """Returns once the weights are copied and may change again. Sending goes on behind."""
        report = Report(version, began=time.monotonic())
        snapshot = await self._snapshots.take(version, weights, on_owner, PATIENCE)
        report.checksum, report.seconds = snapshot.checksum, time.monotonic() - report.began
        report.awaited = {peer for peer in self._followers if peer.version is not None}
        if not report.awaited:
            report.settled.set()
        if self.report:
            self.report.settled.set()
        self.report = report
        self._published.set()
        self._published = asyncio.Event()
        return report

    def add(self, peer: Peer) -> None:
        self._followers[peer] = asyncio.create_task(self._follow(peer))

    def remove(self, peer: Peer) -> None:
        if follower := self._followers.pop(peer, None):
            follower.cancel()
        if self.report:
            self.report.drop(peer)

    def close(self) -> None:
        for peer in list(self._followers):
            self.remove(peer)
        self._broadcaster.close()
        self._for_joiners.close()

    def _is_behind(self, peer: Peer) -> bool:
        return self.report is not None and peer.version != self.report.version

    def _expected_at_broadcast(self) -> set[str]:
        members = (peer for peer in self._followers if peer.route == self._collective)
        return {peer.name for peer in members if not peer.is_late and self._is_behind(peer)}

    def _mark_late(self, names: set[str]) -> None:
        for peer in self._followers:
            peer.is_late |= peer.name in names

    async def _follow(self, peer: Peer) -> None:
        failures = 0
        while True:
            while not self._is_behind(peer):
                peer.is_late = False
                await self._published.wait()
            async with self._engine_lock():
                delivery = Delivery(peer.name, peer.stub, self._settings.timeout)
                try:
                    await self._deliver(peer, delivery)
                    failures = 0
                except Exception as error:
                    if delivery.is_excused:
                        continue
                    failures, peer.is_late = failures + 1, True
                    log.warning("The refit of %s failed: %s", peer.name, describe(error))
                    if failures == MAX_FAILURES_IN_A_ROW:
                        peer.on_give_up(describe(error))
                        return
                    await asyncio.sleep(0.25 * failures)
                finally:
                    delivery.close()
                    self._joining.discard(peer)
                    if not self._joining:
                        self._for_joiners.close()  # Frees its buckets.

    async def _deliver(self, peer: Peer, delivery: Delivery) -> None:
        await delivery.offer(self._offer)
        streaming_since, is_joiner = None, peer.version is None
        is_member = peer.route == self._collective
        if is_member and is_joiner:
            self._joining.add(peer)
        is_crowd = len(self._joining) > MAX_STREAMING_JOINERS
        if is_member and not is_joiner and await self._catches_a_broadcast(peer):
            payload = await self._broadcaster.send(delivery, peer.local_host)
        elif is_member and is_joiner and is_crowd and peer.shared_attempts:
            peer.shared_attempts, streaming_since = peer.shared_attempts - 1, time.monotonic()
            payload = await self._for_joiners.send(delivery, peer.local_host)
        elif peer.route == "ipc":
            payload = await self._payload([delivery], "ipc")
            await delivery.start(payload, ipc=self._store.ipc_route(payload.snapshot.slot))
        else:
            peer.is_late, streaming_since = True, time.monotonic()
            payload = await self._payload([delivery], "grpc")
            await delivery.start(payload, stream=pb.StreamRoute())
            write = stream.throttled(delivery.chunk, self._is_busy) if is_joiner else delivery.chunk
            await stream.send(payload.data, write)
        committed = await delivery.committed(payload, self._plan.size / _SLOWEST_LOAD)
        peer.stream_seconds = time.monotonic() - streaming_since if streaming_since else 0.0
        self._record(peer, payload, committed)

    async def _catches_a_broadcast(self, peer: Peer) -> bool:
        """Where steps are quicker than a stream, a joiner that always streamed would never catch
        up. So it waits for the next broadcast for as long as its last stream took."""
        assert self.report
        patience, peer.stream_seconds = min(peer.stream_seconds, self._settings.timeout), 0.0
        if (
            patience
            and self._broadcaster.works
            and not self._broadcaster.takes(self.report.version)
        ):
            peer.is_late = False
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), patience)
        return self._broadcaster.takes(self.report.version)

    async def _payload(self, deliveries: list[Delivery], route: Route) -> Payload:
        # A step changes nearly every fp32 weight, and a CPU encodes more slowly than NCCL sends.
        pays = any(entry.dtype.itemsize == 2 for entry in self._plan.entries) and (
            route != "ipc" and not (route == "nccl" and self._store.home.type == "cpu")
        )
        bases = {delivery.base for delivery in deliveries}
        use_delta = pays and self._settings.delta == "auto" and len(bases) == 1
        return await self._snapshots.payload(deliveries, bases.pop() if use_delta else None)

    def _record(self, peer: Peer, payload: Payload, committed: pb.Committed) -> None:
        peer.version = payload.snapshot.version
        if (report := self.report) and report.version == peer.version and peer in report.awaited:
            report.seconds = time.monotonic() - report.began
            report.pause_seconds = max(report.pause_seconds, committed.pause_seconds)
            report.bytes = max(report.bytes, len(payload.data))
            report.drop(peer)
        peer.on_commit(peer.version, committed.checksum)
