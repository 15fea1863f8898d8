"""A learner and engines that take turns on the same GPUs.

Sampling and refits hold the GPUs together. The learner waits until none of them is under way, so
nothing is cut short, and every lag works as it does elsewhere.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from paceline.config import Config
from paceline.errors import describe
from paceline.net import rpc
from paceline.v1 import rollout_pb2
from trainer_svc.fleet.router import Fleet, ReplicaHandle

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01
_SLEEP_SECONDS = 600


class ColocationLock:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        offload: Callable[[], Awaitable[None]],
        stop: asyncio.Event,
    ) -> None:
        """It is the engines' turn at first, as they need the room to start."""
        self._fleet, self._offload, self._stop = fleet, offload, stop
        self._replicas, self._have_started = config.rollout.replicas, False
        self._changing = asyncio.Lock()
        self._users, self._is_learners = 0, False

    @contextlib.asynccontextmanager
    async def for_engines(self) -> AsyncIterator[None]:
        async with self._changing:
            if self._is_learners:
                await self._offload()
                self._is_learners = False
            self._users += 1
        try:
            yield
        finally:
            self._users -= 1

    @contextlib.asynccontextmanager
    async def for_learner(self) -> AsyncIterator[None]:
        while True:
            async with self._changing:
                self._have_started |= len(self._fleet.workers) >= self._replicas
                if (self._have_started and not self._users) or self._stop.is_set():
                    if not self._is_learners:
                        await asyncio.gather(*map(_put_to_sleep, self._fleet.workers))
                        self._is_learners = True
                    yield
                    return
            await asyncio.sleep(_POLL_SECONDS)


async def _put_to_sleep(replica: ReplicaHandle) -> None:
    try:
        await rpc.answer(replica.stub.Sleep(rollout_pb2.SleepRequest(), timeout=_SLEEP_SECONDS))
    except rpc.CALL_FAILURES as error:
        log.warning("%s did not free its GPUs: %s", replica.name, describe(error))
