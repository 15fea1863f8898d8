"""Lets an operator act only between two whole steps."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc

from paceline.errors import CallError


class StepLock:
    """Is held by the loop while it updates the weights, or by one operator between steps."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        self.is_closed = False

    @contextlib.asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """Keeps operators out while the weights and the ledger may be of different steps."""
        async with self._lock:
            try:
                yield
            except BaseException:
                self.is_closed = True  # Half a step must never get into a checkpoint.
                raise

    @contextlib.asynccontextmanager
    async def between_steps(self) -> AsyncIterator[None]:
        async with self._lock:
            if self.is_closed:
                raise CallError(grpc.StatusCode.FAILED_PRECONDITION, "the run is ending")
            yield

    async def close(self) -> None:
        """Waits for the operator at work, if any, and refuses all later ones."""
        async with self._lock:
            self.is_closed = True
