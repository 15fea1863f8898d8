"""Runs the learner's blocking calls off the event loop."""

import asyncio
import concurrent.futures
import functools
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec, Protocol, TypeVar

from paceline.distributed.worker_group import WorkerGroup
from paceline.errors import PacelineError

P = ParamSpec("P")
T = TypeVar("T")


class OnLearner(Protocol):
    """Calls a function on the learner's thread, as `asyncio.to_thread` would on any."""

    async def __call__(self, function: Callable[P, T], /, *args: P.args, **kw: P.kwargs) -> T: ...


class LearnerThread:
    """Runs all of the learner's calls on one thread, and refuses them once a rank has failed."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "learner")
        self._working: set[asyncio.Future[Any]] = set()
        self._failed: asyncio.Future[None] = asyncio.Future()
        self._workers, self._are_out_of_step = WorkerGroup(), False

    def is_busy(self) -> bool:
        return bool(self._working)

    def watch(self, workers: WorkerGroup) -> None:
        """Fails every call once a rank fails, as the thread may then be stuck in a collective."""
        self._workers, self._failed = workers, asyncio.wrap_future(workers.failed)
        self._failed.add_done_callback(lambda failed: failed.exception())

    def holding(self, lock: Callable[[], AbstractAsyncContextManager[None]]) -> OnLearner:
        """Returns a `run` that holds `lock` during each call."""

        async def run(function: Callable[P, T], /, *args: P.args, **kw: P.kwargs) -> T:
            async with lock():
                return await self.run(function, *args, **kw)

        return run

    async def run(self, function: Callable[P, T], /, *args: P.args, **kw: P.kwargs) -> T:
        call = functools.partial(function, *args, **kw)
        work = asyncio.wrap_future(self._thread.submit(self._call, call))
        self._working.add(work)
        work.add_done_callback(self._working.discard)
        either: list[asyncio.Future[Any]] = [work, self._failed]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            self._failed.result()  # Raises the rank's error.
        return work.result()

    def _call(self, function: Callable[[], T]) -> T:
        if self._are_out_of_step:
            raise PacelineError("the trainer's ranks are out of step after an error")
        try:
            return function()
        except BaseException:
            # The other ranks may wait in a collective, which the next call's would be mistaken for.
            self._are_out_of_step = self._workers.size > 1
            raise
