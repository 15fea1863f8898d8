"""Starts or awaits the other ranks of a service, and calls their workers from rank 0."""

import concurrent.futures
import contextlib
import itertools
import logging
import socket
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch.distributed as dist

from paceline.distributed import process_group
from paceline.distributed.handshake import authenticate
from paceline.distributed.nccl import BACKLOG
from paceline.distributed.rank_info import START_SECONDS, RankInfo
from paceline.distributed.rendezvous import in_file, invite, open_at, own_host, private_file
from paceline.distributed.socket_channel import SocketChannel
from paceline.distributed.worker import EXIT, Call
from paceline.errors import PacelineError, describe
from paceline.net.address import is_loopback, listen, split_address
from paceline.net.auth import Credentials
from paceline.torch_utils.devices import describe_device

log = logging.getLogger(__name__)

W = TypeVar("W")
P = ParamSpec("P")
T = TypeVar("T")
Future = concurrent.futures.Future
Method = Callable[Concatenate[W, P], T]
"""A method of the worker class `W`, whose arguments are passed by position."""

_HANDSHAKE_SECONDS = 10


class WorkerGroup:
    """Lets rank 0 call the other ranks of its service. Until `start`, it is rank 0 alone."""

    def __init__(self) -> None:
        self.failed: Future[None] = Future()
        """Gets the error of the first rank to fail. The other ranks then exit."""
        self.devices: list[dict[str, str]] = []
        """Describes the device of each rank, once they have started."""
        self._channels: dict[int, SocketChannel] = {}
        self._pending: dict[int, Future[Any]] = {}
        self._call_ids = itertools.count(1)

    @property
    def size(self) -> int:
        return 1 + len(self._channels)

    def start(
        self,
        size: int,
        job: dict[str, Any],
        *,
        on_loopback: bool,
        shares_gpus: bool = False,
        nodes: int = 1,
        rendezvous: str | None = None,
        given: RankInfo | None = None,
    ) -> None:
        """Gives `job` to the other ranks. Under torchrun or srun, `given` describes this one."""
        network = process_group.Network(uuid.uuid4().hex, on_loopback, shares_gpus, nodes > 1)
        if (nodes > 1) != bool(rendezvous):
            raise PacelineError("--rendezvous HOST:PORT goes with more than one node, and only so")
        if size == 1:
            network.prepare()
            self.devices = [describe_device()]
            return
        if dist.is_initialized():
            raise PacelineError("a model on several GPUs needs a process of its own")
        host, port = split_address(rendezvous or "127.0.0.1:0")
        leader = given or RankInfo(0, size, 0, host, port)
        # Any user could write to torch's TCP store, so ranks that all start here meet in a file.
        store_fd = None if given or rendezvous else private_file()
        store = open_at(leader.host, leader.port) if store_fd is None else in_file(store_fd)
        network = replace(network, on_loopback=on_loopback and is_loopback(leader.host))
        with listen(own_host(leader.host), backlog=BACKLOG) as listener:
            invite(store, listener.getsockname()[1], size, nodes)
            local = range(1, 1 if given else size // nodes)
            children = [replace(leader, rank=r, local_rank=r).start(store_fd) for r in local]
            self._accept(listener, size, children)
        for rank, channel in self._channels.items():
            channel.send([network, job])
            threading.Thread(target=self._receive_replies, args=[rank], daemon=True).start()
        with self.surface_worker_errors():
            process_group.join(store, leader, network)
            self.devices = process_group.devices(store, size)

    def broadcast(self, method: Method[W, P, object], *args: P.args, **_: P.kwargs) -> None:
        """Has every other rank call a `remote` method of its worker, and waits for no reply."""
        for rank in self._channels:
            self._send(rank, Call(method.__qualname__, args))

    def call(self, rank: int, method: Method[W, P, T], *args: P.args, **_: P.kwargs) -> Future[T]:
        """Has one other rank call a `remote` method of its worker. Pass the future to `result`."""
        call = Call(method.__qualname__, args, next(self._call_ids))
        pending = self._pending[call.id] = Future[T]()
        self._send(rank, call)
        return pending

    def notify(self, method: Method[W, P, object], *args: P.args, **kw: P.kwargs) -> None:
        """Has every other rank call a `remote_concurrent` method, and neither waits nor raises."""

        def call(rank: int) -> None:
            with contextlib.suppress(PacelineError):  # `failed` reports it.
                self.call(rank, method, *args, **kw)

        for rank in self._channels:  # The link to a frozen rank may be full.
            threading.Thread(target=call, args=[rank], daemon=True).start()

    def call_all(self, own: W, method: Method[W, P, T], *args: P.args, **kw: P.kwargs) -> list[T]:
        """Calls a `remote` method on every rank, here on `own`, and returns the results by rank."""
        pending = [self.call(rank, method, *args, **kw) for rank in range(1, self.size)]
        with self.surface_worker_errors():
            return [method(own, *args, **kw), *map(self.result, pending)]

    def result(self, pending: Future[T]) -> T:
        """Waits for a call's result, and raises as soon as any rank fails."""
        either: list[Future[Any]] = [pending, self.failed]
        seconds, first = process_group.COLLECTIVE_SECONDS, concurrent.futures.FIRST_COMPLETED
        if not concurrent.futures.wait(either, seconds, first).done:
            raise PacelineError(f"a rank gave no answer within {seconds} s")
        if not pending.done():
            self.failed.result()
        return pending.result()

    @contextlib.contextmanager
    def surface_worker_errors(self) -> Iterator[None]:
        """Replaces the error of a collective by that of the failed rank that caused it."""
        try:
            yield
        except RuntimeError:
            if self._channels and concurrent.futures.wait([self.failed], 2).done:
                self.failed.result()
            raise

    def close(self) -> None:
        """Tells the other ranks to exit."""
        self._fail("the ranks were dismissed", status=0)

    def _accept(
        self, listener: socket.socket, size: int, children: list[subprocess.Popen[bytes]]
    ) -> None:
        listener.settimeout(0.2)
        deadline, credentials = time.monotonic() + START_SECONDS, Credentials.from_environment()
        while missing := sorted(set(range(1, size)) - self._channels.keys()):
            if any(child.poll() is not None for child in children):
                raise PacelineError("a rank ended as it started: see its output above")
            if time.monotonic() > deadline:
                raise PacelineError(f"ranks {missing} did not come within {START_SECONDS} s")
            with contextlib.suppress(OSError):
                self._admit(*listener.accept(), credentials, missing)

    def _admit(
        self, connection: socket.socket, peer: Any, credentials: Credentials, missing: list[int]
    ) -> None:
        try:
            connection.settimeout(_HANDSHAKE_SECONDS)
            authenticate(connection, credentials, is_leader=True)
            if (rank := int(connection.recv(8, socket.MSG_WAITALL))) not in missing:
                raise PacelineError(f"no rank {rank} is awaited")
            self._channels[rank] = SocketChannel(connection)
        except (OSError, ValueError, PacelineError) as error:
            log.warning("Refused a rank from %s: %s", peer[0], describe(error))
            connection.close()

    def _send(self, rank: int, message: Call) -> None:
        try:
            self._channels[rank].send(message)
        except OSError:
            self.result(self.failed)

    def _receive_replies(self, rank: int) -> None:
        try:
            while (reply := self._channels[rank].receive()).id:
                pending = self._pending.pop(reply.id)
                if reply.error:
                    pending.set_exception(PacelineError(f"rank {rank}: {reply.error}"))
                else:
                    pending.set_result(reply.result)
            self._fail(f"rank {rank} failed: {reply.error}")
        except (OSError, ValueError) as error:
            self._fail(f"rank {rank} is gone: {error}")

    def _fail(self, cause: str, status: int = 1) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.failed.set_exception(PacelineError(cause))
            for channel in self._channels.values():
                with contextlib.suppress(OSError):
                    channel.send(Call(EXIT, (status,)))
                channel.close()
