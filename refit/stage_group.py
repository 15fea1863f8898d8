"""Drives the stages of all of a replica's ranks as one, from rank 0."""

import contextlib
import functools
from collections.abc import Sequence

import torch

from paceline.distributed.worker_group import WorkerGroup
from paceline.errors import PacelineError
from refit.checksum import digest
from refit.communicator import Communicator
from refit.plan import Plan
from refit.stage import Stage, Update
from refit.transports.base import Transfer

_PIECE_SIZE = 8 << 20
"""Bytes are handed on in pieces this small, as decode steps are sent over the same link."""


class StageGroup:
    """Stages one share on each rank. With one rank, `own` holds the whole version."""

    def __init__(self, device: torch.device, workers: WorkerGroup) -> None:
        self.own, self._workers = Stage(device), workers

    def allocate(self, plan: Plan, on_host: bool) -> None:
        self._workers.call_all(self.own, Stage.allocate, plan, on_host)

    def needs_pause(self, transfer: Transfer) -> bool:
        """Returns whether the engine must stand still during `fill`.

        A GPU may run a broadcast and the engine's collective in either order. If two ranks chose
        differently, each would wait for the other, by way of the trainer.
        """
        return self._workers.size > 1 and isinstance(transfer, Communicator)

    def fill(self, transfer: Transfer, shares: Sequence[list[int]], is_delta: bool) -> str:
        """Receives a payload, whose parts have these sizes, and returns the stages' checksum."""
        if isinstance(transfer, Communicator):
            return digest(b"".join(self._receive(transfer, shares, is_delta)))
        sums = [self.own.fill(transfer, 0, shares[0], is_delta)]
        for rank in range(1, len(shares)):
            sums.append(self._hand_on(transfer, rank, shares[rank], is_delta))
        return digest(b"".join(sums))

    def load(self, update: Update) -> None:
        """Loads the version on every rank, and here by `update`. Call it on the engine's thread."""
        pending = [self._workers.call(rank, Stage.load) for rank in range(1, self._workers.size)]
        try:
            with self._workers.surface_worker_errors():
                self.own.load(update)
        finally:
            for call in pending:
                self._workers.result(call)

    def _receive(
        self, transfer: Communicator, shares: Sequence[list[int]], is_delta: bool
    ) -> list[bytes]:
        """Has each rank receive its own share, straight from the trainer's ranks."""
        workers, group = self._workers, transfer.group
        if workers.size > 1:
            transfer.on_abort = functools.partial(workers.notify, Stage.abort, group.name)
            workers.call_all(self.own, Stage.wait_for_engine)
        pending = [
            workers.call(rank, Stage.receive, group, rank, shares[rank], is_delta)
            for rank in range(1, workers.size)
        ]
        try:
            return [self.own.fill(transfer, 0, shares[0], is_delta), *map(workers.result, pending)]
        except BaseException:
            transfer.abort()
            for call in pending:  # No rank may still write once the next transfer begins.
                with contextlib.suppress(PacelineError):
                    workers.result(call)
            raise

    def _hand_on(self, transfer: Transfer, rank: int, parts: list[int], is_delta: bool) -> bytes:
        """Passes a share that came by the gRPC stream or CUDA IPC to the rank that stages it."""
        workers = self._workers
        workers.result(workers.call(rank, Stage.begin, sum(parts), is_delta))
        for piece in transfer.buckets(rank, parts, _PIECE_SIZE):
            workers.result(workers.call(rank, Stage.write, piece.cpu().numpy()))
        return workers.result(workers.call(rank, Stage.finish))
