"""The one thread on which the learner works, as the event loop sees it."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from paceline.distributed.worker_group import WorkerGroup
from paceline.errors import PacelineError


class LearnerThread:
    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "learner")
        self._working: set[asyncio.Future[Any]] = set()
        self._failed: asyncio.Future[None] = asyncio.Future()
        self._workers, self._are_out_of_step = WorkerGroup(), False
        self.turn: Callable[[], AbstractAsyncContextManager[None]] = contextlib.nullcontext
        """Is held while the learner needs its GPUs."""

    def is_busy(self) -> bool:
        return bool(self._working)

    def watch(self, workers: WorkerGroup) -> None:
        """When a rank fails, the thread may be stuck in a collective, and none must wait for it."""
        self._workers, self._failed = workers, asyncio.wrap_future(workers.failed)
        self._failed.add_done_callback(lambda failed: failed.exception())

    async def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        async with self.turn():
            return await self.out_of_turn(function, *arguments)

    async def out_of_turn(self, function: Callable[..., Any], *arguments: Any) -> Any:
        work = asyncio.wrap_future(self._thread.submit(self._call, function, *arguments))
        self._working.add(work)
        work.add_done_callback(self._working.discard)
        await asyncio.wait([work, self._failed], return_when=asyncio.FIRST_COMPLETED)
        return (work if work.done() else self._failed).result()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._are_out_of_step:
            raise PacelineError("the trainer's ranks are out of step after an error")
        try:
            return function(*arguments)
        except BaseException:
            # The other ranks may wait in a collective, which the next call's would be mistaken for.
            self._are_out_of_step = self._workers.size > 1
            raise
