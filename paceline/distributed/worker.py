"""Runs a rank other than 0, which makes the calls that rank 0's `WorkerGroup` sends it."""

import concurrent.futures
import os
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from paceline.distributed import process_group, rendezvous
from paceline.distributed.handshake import authenticate
from paceline.distributed.rank_info import START_SECONDS, STORE_FD, RankInfo
from paceline.distributed.socket_channel import SocketChannel, make_sendable
from paceline.errors import PacelineError, describe
from paceline.net.auth import Credentials

F = TypeVar("F", bound=Callable[..., Any])

EXIT = "exit"
_THREADS = 256
"""So many that an abort never queues behind the calls that it is to end. They start on demand."""

_in_order: dict[str, Callable[..., Any]] = {}
_concurrent: dict[str, Callable[..., Any]] = {}
_attached: dict[str, object] = {}


def remote(method: F) -> F:
    """Lets rank 0 call a method, in order. It may hold collectives, so its error ends all ranks."""
    _in_order[method.__qualname__] = method
    return method


def remote_concurrent(method: F) -> F:
    """Lets rank 0 call a method beside the others. Its error goes only to the caller."""
    _concurrent[method.__qualname__] = method
    return method


def attach(part: object) -> None:
    """Has rank 0's calls of the methods of this object's class go to it, not to the worker."""
    _attached[type(part).__name__] = part


@dataclass(frozen=True)
class Call:
    """Asks a rank to call a method. The `id` is 0 if it wants no reply."""

    method: str
    arguments: tuple[Any, ...]
    id: int = 0

    def run(self, methods: dict[str, Callable[..., Any]], worker: object) -> Any:
        target = _attached.get(self.method.partition(".")[0], worker)
        return methods[self.method](target, *self.arguments)


@dataclass(frozen=True)
class Reply:
    """Carries the outcome of a `Call`. With `id` 0, it reports the error that ends this rank."""

    id: int
    result: Any = None
    error: str = ""


make_sendable(Call)
make_sendable(Reply)
make_sendable(process_group.Network)


def follow(rank: RankInfo, build_worker: Callable[[dict[str, Any]], object]) -> NoReturn:
    """Builds a worker from rank 0's job, and serves calls until rank 0 dismisses it or is gone."""
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)  # Rank 0 needs this rank for its last checkpoint.
    if store_fd := os.environ.pop(STORE_FD, ""):
        store = rendezvous.in_file(int(store_fd))
    else:
        store = rendezvous.dial(rank.host, rank.port)
    port, _, _ = rendezvous.wait_for_invitation(store)
    channel, inbox = _connect(rank, port), queue.SimpleQueue[Call]()
    network, job = channel.receive()
    worker = concurrent.futures.Future[object]()
    threading.Thread(target=_listen, args=[channel, inbox, worker], daemon=True).start()
    try:
        process_group.join(store, rank, network)
        worker.set_result(build_worker(job))
        while True:
            call = inbox.get()
            result = call.run(_in_order, worker.result())
            if call.id:
                channel.send(Reply(call.id, result))
    except BaseException as error:
        if not isinstance(error, PacelineError):
            traceback.print_exc()
        try:
            channel.send(Reply(0, error=describe(error)))
        finally:
            os._exit(1)


def _connect(rank: RankInfo, port: int) -> SocketChannel:
    credentials = Credentials.from_environment()
    try:
        connection = socket.create_connection(
            (rendezvous.leader_host(rank.host), port), START_SECONDS
        )
        authenticate(connection, credentials, is_leader=False)
        connection.sendall(b"%8d" % rank.rank)
    except (OSError, PacelineError) as error:
        raise PacelineError(f"cannot join rank 0 at {rank.host}: {describe(error)}") from None
    return SocketChannel(connection)


def _listen(
    channel: SocketChannel,
    inbox: queue.SimpleQueue[Call],
    worker: concurrent.futures.Future[object],
) -> None:
    """Receives on a thread of its own, as the main one may be stuck in a collective."""

    def run(call: Call) -> None:
        try:
            built = worker.result()
            process_group.select_gpu()
            channel.send(Reply(call.id, call.run(_concurrent, built)))
        except Exception as error:
            channel.send(Reply(call.id, error=describe(error)))

    threads = concurrent.futures.ThreadPoolExecutor(_THREADS)
    try:
        while (call := channel.receive()).method != EXIT:
            if call.method in _concurrent:
                threads.submit(run, call)
            else:
                inbox.put(call)
        os._exit(*call.arguments)
    finally:
        os._exit(1)


def run_node(host: str, port: int, node: int) -> None:
    """Starts the ranks of a machine other than the first, and waits for their end."""
    _, world_size, nodes = rendezvous.wait_for_invitation(rendezvous.dial(host, port))
    if not 0 < node < nodes:
        raise PacelineError(f"--node-rank must be from 1 to {nodes - 1}")
    per_node = world_size // nodes
    ranks = [
        RankInfo(node * per_node + local_rank, world_size, local_rank, host, port).start()
        for local_rank in range(per_node)
    ]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The first node drains, and then ends them.
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        time.sleep(0.2)
    if any(statuses):
        raise PacelineError("a rank failed or was lost: see the first node's log")
