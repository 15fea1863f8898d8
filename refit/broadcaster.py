"""Gathers the receivers that are ready into one broadcast, and keeps their group."""

import asyncio
import functools
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import torch

from paceline.distributed.nccl import host_store
from paceline.errors import PacelineError, describe
from paceline.v1 import refit_pb2 as pb
from refit.delivery import Delivery
from refit.snapshots import Payload
from refit.transports.collective import Communicator

log = logging.getLogger(__name__)

ATTEMPTS_PER_VERSION = 2
MAX_FAILURES_IN_A_ROW = 6


class Broadcaster:
    def __init__(
        self,
        *,
        device: torch.device,
        bucket_size: int,
        timeout: float,
        patience: float,
        awaited: Callable[[], set[str]],
        on_late: Callable[[set[str]], None],
        payload: Callable[[list[Delivery]], Awaitable[Payload]],
    ) -> None:
        """A broadcast waits up to `patience` for the receivers that `awaited` names."""
        self._device, self._bucket_size, self._timeout = device, bucket_size, timeout
        self._patience, self._awaited, self._payload = patience, awaited, payload
        self._on_late = on_late
        self._turn = asyncio.Lock()
        self._gathering: tuple[list[Delivery], asyncio.Task[Payload]] | None = None
        self._group: Communicator | None = None
        self._version, self._attempts, self._may_retry = -1, 0, False
        self._failures_in_a_row = 0
        self._members: set[str] = set()

    @property
    def works(self) -> bool:
        return self._failures_in_a_row < MAX_FAILURES_IN_A_ROW

    def takes(self, version: int) -> bool:
        """False for a receiver that has missed this version's broadcast."""
        return self.works and (bool(self._gathering) or version > self._version or self._may_retry)

    async def send(self, delivery: Delivery, host: str) -> Payload:
        """Returns when the payload has left. `host` is our address as the receiver sees it."""
        if not self._gathering:
            members: list[Delivery] = []
            task = asyncio.create_task(self._broadcast(members, host))
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._gathering = members, task
        self._gathering[0].append(delivery)
        return await asyncio.shield(self._gathering[1])

    def close(self) -> None:
        if self._group:
            self._group.abort()

    async def _broadcast(self, arrived: list[Delivery], host: str) -> Payload:
        async with self._turn:
            deadline = time.monotonic() + self._patience
            while missing := self._awaited() - {delivery.name for delivery in arrived}:
                if time.monotonic() > deadline:
                    log.info("The broadcast goes ahead without %s", ", ".join(sorted(missing)))
                    self._on_late(missing)
                    break
                await asyncio.sleep(0.002)
            self._gathering = None
            members = [delivery for delivery in arrived if delivery.is_open]
            if not members:
                raise PacelineError("every receiver has left")
            payload = await self._payload(members)
            await self._attempt(members, payload, host)
            return payload

    async def _attempt(self, members: list[Delivery], payload: Payload, host: str) -> None:
        if payload.snapshot.version > self._version:
            self._version, self._attempts = payload.snapshot.version, 0
        self._attempts, self._may_retry = self._attempts + 1, False
        group, route = self._group_of(members, host)
        causes: list[str] = []

        def fail(cause: str) -> None:
            """The others may be waiting for bytes that pass through the one that failed."""
            if not causes:
                causes.append(cause)
                group.abort()
                for delivery in members:
                    delivery.cancel_without_blame()
                self._note_failure(cause)

        def watch(name: str, outcome: asyncio.Future[Any]) -> None:
            if error := TimeoutError("no commit") if outcome.cancelled() else outcome.exception():
                fail(f"{name}: {describe(error)}")
            else:
                self._failures_in_a_row = 0

        for delivery in members:
            delivery.outcome.add_done_callback(functools.partial(watch, delivery.name))
        try:
            ranks = enumerate(members, 1)
            await asyncio.gather(*(d.start(payload, collective=route(rank)) for rank, d in ranks))
            await asyncio.to_thread(group.send, payload.data, self._bucket_size)
        except Exception as error:
            fail(describe(error))
            raise PacelineError(f"the broadcast failed: {causes[0]}") from None

    def _note_failure(self, cause: str) -> None:
        self._may_retry = self._attempts < ATTEMPTS_PER_VERSION
        self._failures_in_a_row += 1
        log.warning("A broadcast was aborted and will be sent again: %s", cause)
        if self._failures_in_a_row == MAX_FAILURES_IN_A_ROW:
            log.warning("Broadcasts keep failing, so weights go over gRPC from now on")

    def _group_of(
        self, members: list[Delivery], host: str
    ) -> tuple[Communicator, Callable[[int], pb.CollectiveRoute]]:
        """The last group if it still is these members, else a new one. With each rank's route."""
        group, names, port = self._group, {delivery.name for delivery in members}, 0
        is_whole = group and group.is_alive and all(d.group == group.name for d in members)
        if not group or not is_whole or names != self._members:
            self.close()
            store = host_store(host, self._timeout)
            name, size, port = f"refit-{uuid.uuid4().hex[:8]}", len(members) + 1, store.port
            log.info("Forming the group %s with %s", name, ", ".join(sorted(names)))
            group = Communicator(name, lambda: store, 0, size, self._device, host, self._timeout)
            self._group, self._members = group, names
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        return group, lambda rank: pb.CollectiveRoute(
            group=group.name, backend=backend, store_port=port, rank=rank, size=len(members) + 1
        )
