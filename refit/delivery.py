"""Makes the Refit call that delivers one payload to one peer."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline.errors import PacelineError
from paceline.net import rpc
from paceline.v1 import refit_pb2 as pb
from paceline.v1.refit_pb2_grpc import RefitServiceStub
from refit.plan import Part

_SLOWEST_LOAD = 100e6
"""A receiver is silent while it verifies and loads, at no fewer bytes a second than this."""


@dataclass(eq=False)
class Peer:
    """Describes a receiver to the sender. It is a joiner until it has committed a version."""

    name: str
    stub: RefitServiceStub
    transport: str
    local_host: str
    """This machine's address, as the receiver reaches it."""
    on_commit: Callable[[int, str], None]
    """Is called with each committed version and its checksum."""
    on_give_up: Callable[[str], None]
    version: int | None = None
    side_broadcasts: int = 0
    """Those that it has been in since it last caught up. Nobody can tell who made one fail."""
    catch_up_seconds: float = 0.0
    """How long its last transfer took, if that was not the fleet's broadcast."""


@dataclass(frozen=True)
class Payload:
    """Names one version's bytes: all of them, or a delta against the version `base`."""

    version: int
    checksum: str
    sizes: dict[Part, int]
    slot: int
    base: int | None = None
    base_slot: int | None = None

    @property
    def shares(self) -> list[list[Part]]:
        return [list(parts) for _, parts in itertools.groupby(self.sizes, lambda part: part.share)]


class Delivery:
    """Makes one Refit call to one peer. Every wait in it has a deadline."""

    payload: Payload
    """What `start` has announced."""

    def __init__(self, peer: Peer, offer: pb.Offer, timeout: float) -> None:
        self.peer, self._offer, self._timeout = peer, offer, timeout
        self._call: Any = peer.stub.Refit()  # type: ignore[call-arg]
        self.ready = pb.Ready()
        self.is_blameless = False
        """Whether it was cancelled for a reason that is not this receiver's fault."""
        self.outcome: asyncio.Future[pb.RefitResponse] = asyncio.Future()

    async def offer(self) -> None:
        """Returns once the receiver is ready, and starts watching for its commit."""
        await self._write(offer=self._offer)
        async with rpc.deadline(self._timeout, "answer to the offer"):
            self.ready = (await rpc.read(self._call)).ready
        self.outcome = asyncio.create_task(rpc.read(self._call))
        self.outcome.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def start(self, payload: Payload, **route: Any) -> None:
        """Announces the payload, and the one field of `Start.route` by which it comes."""
        self.payload = payload
        start = pb.Start(
            version=payload.version, checksum=payload.checksum, base=payload.base, **route
        )
        for parts in payload.shares:
            start.shares.add(parts=[payload.sizes[part] for part in parts])
        await self._write(start=start)

    async def chunk(self, data: bytes) -> None:
        await self._write(chunk=data)

    async def committed(self) -> pb.Committed:
        async with rpc.deadline(self._timeout + self._offer.plan.size / _SLOWEST_LOAD, "commit"):
            committed = (await self.outcome).committed
        if committed.checksum != self.payload.checksum:
            raise PacelineError("the receiver committed other weights than were sent")
        return committed

    @property
    def is_open(self) -> bool:
        return not self._call.done()

    def on_close(self, callback: Callable[[], None]) -> None:
        self._call.add_done_callback(lambda _: callback())

    def close(self) -> None:
        """Aborts the transfer on the receiver, if it is still under way."""
        self._call.cancel()

    def cancel_without_blame(self) -> None:
        self.is_blameless = True
        self.close()

    async def _write(self, **message: Any) -> None:
        async with rpc.deadline(self._timeout, "room on the stream"):
            await rpc.write(self._call, pb.RefitRequest(**message))
