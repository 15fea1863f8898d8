"""Rank 0's side: starts or awaits the other ranks, and calls on them."""

import concurrent.futures
import contextlib
import itertools
import os
import socket
import subprocess
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch.distributed as dist

from paceline.distributed import process_group
from paceline.distributed.nccl import BACKLOG, host_store
from paceline.distributed.rank_info import START_SECONDS, RankInfo
from paceline.distributed.socket_channel import SocketChannel
from paceline.errors import PacelineError
from paceline.net.address import is_loopback, listen, split_address
from paceline.net.auth import is_insecure
from paceline.net.peers import is_own_user

Future = concurrent.futures.Future


class WorkerGroup:
    """Without `start`, it is rank 0 alone."""

    def __init__(self) -> None:
        self.failed: Future[None] = Future()
        """Gets the error of the first rank to fail. The team is then gone."""
        self._links: dict[int, SocketChannel] = {}
        self._awaited: dict[int, Future[Any]] = {}
        self._numbers = itertools.count(1)

    @property
    def size(self) -> int:
        return 1 + len(self._links)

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
        """Each other rank gets `job`. Under torchrun or srun, `given` is this one's place."""
        network = process_group.Network(uuid.uuid4().hex, on_loopback, shares_gpus, nodes > 1)
        if (nodes > 1) != bool(rendezvous):
            raise PacelineError("--rendezvous HOST:PORT goes with more than one node, and only so")
        if size == 1:
            network.prepare()
            return
        if dist.is_initialized():
            raise PacelineError("a model on several GPUs needs a process of its own")
        host, port = split_address(rendezvous or "127.0.0.1:0")
        place = given or RankInfo(0, size, 0, host, port)
        # The name of rank 0's machine may stand for loopback there, and nowhere else.
        own = place.host if is_loopback(place.host) else "::" if ":" in place.host else "0.0.0.0"
        # Any user could write to torch's TCP store, so ranks that all start here meet in a file.
        store_fd = None if given or rendezvous else process_group.private_file()
        if store_fd is None:
            store, place = _rendezvous(own, place)
        else:
            store = process_group.file_store(store_fd)
        network = replace(network, on_loopback=on_loopback and is_loopback(place.host))
        with listen(own, backlog=BACKLOG) as listener:
            store.set("team", f"{listener.getsockname()[1]} {size} {nodes}")
            local = range(1, 1 if given else size // nodes)
            children = [replace(place, rank=r, local_rank=r).start(store_fd) for r in local]
            self._accept(listener, size, children)
        for rank, link in self._links.items():
            link.send([asdict(network), job])
            threading.Thread(target=self._hear, args=[rank, link], daemon=True).start()
        with self.surface_worker_errors():
            process_group.join(store, place, network)

    def tell(self, call: str, *arguments: Any) -> None:
        """Has every other rank make a call. Expects no answer."""
        for rank in self._links:
            self._send(rank, [0, call, arguments])

    def ask(self, rank: int, call: str, *arguments: Any) -> Future[Any]:
        number = next(self._numbers)
        answer = self._awaited[number] = Future[Any]()
        self._send(rank, [number, call, arguments])
        return answer

    def ask_all(self, call: str, *arguments: Any) -> list[Future[Any]]:
        return [self.ask(rank, call, *arguments) for rank in range(1, self.size)]

    def answer(self, asked: Future[Any]) -> Any:
        either: list[Future[Any]] = [asked, self.failed]
        first = concurrent.futures.FIRST_COMPLETED
        if not concurrent.futures.wait(either, process_group.COLLECTIVE_SECONDS, first).done:
            raise PacelineError(
                f"a rank gave no answer within {process_group.COLLECTIVE_SECONDS} s"
            )
        return (asked if asked.done() else self.failed).result()

    @contextlib.contextmanager
    def surface_worker_errors(self) -> Iterator[None]:
        """A collective fails here too when a rank has failed, whose error then says more."""
        try:
            yield
        except RuntimeError:
            if self._links and concurrent.futures.wait([self.failed], 2).done:
                self.failed.result()
            raise

    def close(self) -> None:
        """The other ranks exit."""
        self._fail("the ranks were dismissed", status=0)

    def _accept(
        self, listener: socket.socket, size: int, children: list[subprocess.Popen[bytes]]
    ) -> None:
        listener.settimeout(0.2)
        deadline = time.monotonic() + START_SECONDS
        while missing := sorted(set(range(1, size)) - self._links.keys()):
            if any(child.poll() is not None for child in children):
                raise PacelineError("a rank ended as it started: see its output above")
            if time.monotonic() > deadline:
                raise PacelineError(f"ranks {missing} did not come within {START_SECONDS} s")
            with contextlib.suppress(OSError, ValueError):
                connection = listener.accept()[0]
                if _is_another_user(connection):
                    connection.close()
                    continue
                connection.settimeout(5)
                if (rank := int(connection.recv(8, socket.MSG_WAITALL))) in missing:
                    self._links[rank] = SocketChannel(connection)

    def _send(self, rank: int, message: Any) -> None:
        try:
            self._links[rank].send(message)
        except OSError:
            self.answer(self.failed)

    def _hear(self, rank: int, link: SocketChannel) -> None:
        try:
            while True:
                number, error, result = link.receive()
                if not number:
                    return self._fail(f"rank {rank} failed: {error}")
                if error:
                    self._awaited.pop(number).set_exception(PacelineError(f"rank {rank}: {error}"))
                else:
                    self._awaited.pop(number).set_result(result)
        except (OSError, ValueError) as error:
            self._fail(f"rank {rank} is gone: {error}")

    def _fail(self, cause: str, status: int = 1) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.failed.set_exception(PacelineError(cause))
            for link in self._links.values():
                with contextlib.suppress(OSError):
                    link.send([0, "exit", [status]])
                link.close()


def _is_another_user(connection: socket.socket) -> bool:
    """Returns False for a peer on another machine, as only this one's users can be told apart."""
    peer, local = connection.getpeername(), connection.getsockname()
    is_here = is_loopback(peer[0]) or peer[0] == local[0]
    return is_here and not is_insecure() and not is_own_user(peer, local)


def _rendezvous(own_host: str, place: RankInfo) -> tuple[dist.Store, RankInfo]:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun is its host.
        return process_group.dial(place.host, place.port), place
    try:
        store = host_store(own_host, START_SECONDS, place.port)
    except OSError as error:
        raise PacelineError(f"cannot listen on port {place.port}: {error.strerror}") from None
    return store, replace(place, port=store.port)
