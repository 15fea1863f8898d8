"""The sending side of one Refit call."""

import asyncio
from typing import Any

from paceline.errors import PacelineError
from paceline.net import rpc
from paceline.v1 import refit_pb2 as pb
from refit.snapshots import Payload


class Delivery:
    def __init__(self, name: str, stub: Any, timeout: float) -> None:
        self.name, self._timeout = name, timeout
        self._call = stub.Refit()
        self.base: int | None = None
        self.group = ""
        self.is_excused = False
        """It was cut short for reasons that are not this receiver's fault."""
        self.outcome: asyncio.Future[Any] = asyncio.Future()

    async def offer(self, offer: pb.Offer) -> None:
        """Returns once the receiver is ready, and starts watching for its verdict."""
        await self._write(offer=offer)
        async with rpc.deadline(self._timeout, "answer to the offer"):
            ready = (await rpc.read(self._call)).ready
        self.base, self.group = ready.base if ready.HasField("base") else None, ready.group
        self.outcome = asyncio.create_task(rpc.read(self._call))
        self.outcome.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def start(self, payload: Payload, **route: Any) -> None:
        await self._write(start=payload.start(**route))

    async def chunk(self, data: bytes) -> None:
        await self._write(chunk=data)

    async def committed(self, payload: Payload, extra_seconds: float = 0) -> pb.Committed:
        async with rpc.deadline(self._timeout + extra_seconds, "commit"):
            committed = (await self.outcome).committed
        if committed.checksum != payload.snapshot.checksum:
            raise PacelineError("the receiver committed other weights than were sent")
        return committed

    @property
    def is_open(self) -> bool:
        return not self._call.done()

    def close(self) -> None:
        """Aborts the transfer on the receiver, if it is still under way."""
        self._call.cancel()

    def cancel_without_blame(self) -> None:
        self.is_excused = True
        self.close()

    async def _write(self, **message: Any) -> None:
        async with rpc.deadline(self._timeout, "room on the stream"):
            await rpc.write(self._call, pb.RefitRequest(**message))
