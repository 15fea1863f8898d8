"""A transport has a sending half in the trainer, and a receiving half in a replica."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import grpc
import torch
from torch import Tensor

from paceline.config.refit import RefitConfig
from paceline.v1 import refit_pb2 as pb
from refit.delivery import Delivery, Peer
from refit.snapshots import Snapshots


@dataclass(frozen=True)
class SenderContext:
    """Holds what a sending half is built from."""

    snapshots: Snapshots
    device: torch.device
    settings: RefitConfig
    patience: float
    learner_is_busy: Callable[[], bool]


@dataclass(frozen=True)
class Source:
    """Describes the one sender whose offers a replica takes. A receiving half is built from it."""

    incarnation: str
    host: str
    settings: RefitConfig


class SendingHalf(ABC):
    """Sends to every peer on its transport. The last three methods are optional."""

    @abstractmethod
    def reaches(self, gpu: str) -> bool:
        """Returns whether it can send to a replica on the GPU of that UUID, or on none if empty."""

    @abstractmethod
    async def send(self, delivery: Delivery) -> pb.Committed:
        """Sends the newest version to a receiver that is ready, and waits for its commit."""

    def expect(self, peer: Peer) -> None:  # noqa: B027
        """Notes that `peer` is up to date, so the next version's transfer may wait for it."""

    def forget(self, peer: Peer) -> None:  # noqa: B027
        """Notes that `peer` has failed or left, so no transfer may wait for it."""

    def close(self) -> None:  # noqa: B027
        """Aborts whatever is shared with the peers."""


class Transfer(Protocol):
    """Yields one payload as it arrives."""

    def buckets(self, share: int, parts: Sequence[int], bucket_size: int) -> Iterator[Tensor]:
        """Blocks for each bucket of a share, whose parts have these sizes. Ask for shares in order.

        A bucket is valid until the next is asked for.
        """

    def abort(self) -> None:
        """Makes `buckets` raise soon, from any thread. Nothing is written to them afterwards."""


class ReceivingHalf(ABC):
    """Receives from one sender. The last two methods are optional."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self._source, self._device = source, device

    @abstractmethod
    def open(self, start: pb.Start, context: grpc.aio.ServicerContext) -> Transfer: ...

    def announce(self, ready: pb.Ready) -> None:  # noqa: B027
        """Adds to the answer to an offer what the sending half must know."""

    def close(self) -> None:  # noqa: B027
        """Aborts whatever is shared with the sender."""


@dataclass(frozen=True)
class Transport:
    route: str
    """The field of `Start.route` that its sending half sets."""
    sender: Callable[[SenderContext], SendingHalf]
    receiver: type[ReceivingHalf]
