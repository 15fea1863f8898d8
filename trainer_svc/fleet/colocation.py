"""Shares the same GPUs between the learner and the engines."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from paceline import right_of_way
from paceline.errors import Stopped, describe
from paceline.net import rpc
from paceline.v1 import rollout_pb2
from trainer_svc.fleet.fleet import Fleet, ReplicaHandle

log = logging.getLogger(__name__)

GpuLock = Callable[[], contextlib.AbstractAsyncContextManager[None]]
_SLEEP_SECONDS = 600
START_SECONDS = 900
"""Once one replica has joined, the learner waits this long for the others."""


class ColocationLock:
    """Sampling and refits hold the GPUs together, and the learner holds them alone.

    The learner waits until the engines are idle, so nothing is cut short, and every lag works as
    it does elsewhere. The engines go first, as all `replicas` of them need the memory to start.
    """

    def __init__(self, fleet: Fleet, replicas: int, stop: asyncio.Event) -> None:
        self._fleet, self._replicas_to_start, self._stop = fleet, replicas, stop
        self._handover = asyncio.Lock()
        self._engine_users, self._released = 0, asyncio.Event()
        self._offload_learner: Callable[[], Awaitable[None]] | None = None  # While it has the GPUs.

    @contextlib.asynccontextmanager
    async def for_engines(self) -> AsyncIterator[None]:
        async with self._handover:
            if self._offload_learner:
                await self._offload_learner()
                self._offload_learner = None
            self._engine_users += 1
        try:
            yield
        finally:
            self._engine_users -= 1
            self._released.set()

    @contextlib.asynccontextmanager
    async def for_learner(self, offload: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """Puts the engines to sleep. `offload` is called when they next need the GPUs."""
        while True:
            with contextlib.suppress(Stopped):  # The last checkpoint needs the GPUs too.
                await rpc.unless_stopped(self._stop, self._wait_until_idle())
            async with self._handover:
                if not self._engine_users or self._stop.is_set():
                    if not self._offload_learner:
                        await asyncio.gather(*map(_put_to_sleep, self._fleet.workers))
                        self._offload_learner = offload
                    yield
                    return

    async def _wait_until_idle(self) -> None:
        if self._replicas_to_start:
            await _wait_for_replicas(self._fleet, self._replicas_to_start)
            self._replicas_to_start = 0
        while self._engine_users:
            self._released.clear()
            await self._released.wait()


@contextlib.asynccontextmanager
async def ahead_of_engines(gpu: str, has_backlog: Callable[[], bool]) -> AsyncIterator[None]:
    """Side by side with engines, gives the learner its GPU first if groups are piling up."""
    with right_of_way.claim(gpu) if has_backlog() else contextlib.nullcontext():
        yield


async def _wait_for_replicas(fleet: Fleet, count: int) -> None:
    await fleet.wait_until(lambda: bool(fleet.workers))
    try:
        async with asyncio.timeout(START_SECONDS):
            await fleet.wait_until(lambda: len(fleet.workers) >= count)
    except TimeoutError:
        log.warning("Training begins with %d of %d replicas", len(fleet.workers), count)


async def _put_to_sleep(replica: ReplicaHandle) -> None:
    try:
        await rpc.answer(replica.stub.Sleep(rollout_pb2.SleepRequest(), timeout=_SLEEP_SECONDS))
    except rpc.CALL_FAILURES as error:
        log.warning("%s did not free its GPUs: %s", replica.name, describe(error))
