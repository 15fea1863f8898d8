"""The side of every rank but 0."""

import concurrent.futures
import os
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch.distributed as dist

from paceline.distributed import process_group
from paceline.distributed.rank_info import START_SECONDS, STORE_FD, RankInfo
from paceline.distributed.socket_channel import SocketChannel
from paceline.errors import PacelineError, describe


@dataclass(frozen=True)
class Calls:
    """All that rank 0 may ask for, by name."""

    in_order: Mapping[str, Callable[..., Any]]
    """They may hold collectives, so an error ends every rank."""
    aside: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """They run beside the others, and an error goes only to whoever asked."""


def follow(place: RankInfo, take_job: Callable[[dict[str, Any]], Calls]) -> NoReturn:
    """Ends the process when rank 0 says so, or is gone."""
    for number in signal.SIGTERM, signal.SIGINT:  # Rank 0 needs this one for its checkpoint.
        signal.signal(number, signal.SIG_IGN)
    store_fd = os.environ.pop(STORE_FD, "")
    store = (
        process_group.file_store(int(store_fd))
        if store_fd
        else process_group.dial(place.host, place.port)
    )
    connection = socket.create_connection((place.host, _workers(store)[0]), START_SECONDS)
    connection.sendall(b"%8d" % place.rank)
    link, inbox = SocketChannel(connection), queue.SimpleQueue[Any]()
    network, job = link.receive()
    calls: concurrent.futures.Future[Calls] = concurrent.futures.Future()
    threading.Thread(target=_listen, args=[link, inbox, calls], daemon=True).start()
    try:
        process_group.join(store, place, process_group.Network(**network))
        calls.set_result(take_job(job))
        while True:
            number, call, arguments = inbox.get()
            result = calls.result().in_order[call](*arguments)
            if number:
                link.send([number, "", result])
    except BaseException as error:
        if not isinstance(error, PacelineError):
            traceback.print_exc()
        try:
            link.send([0, describe(error), None])
        finally:
            os._exit(1)


def _listen(
    link: SocketChannel, inbox: queue.SimpleQueue[Any], calls: concurrent.futures.Future[Calls]
) -> None:
    """On a thread of its own, as the main one may be stuck in a collective with a dead rank."""

    def aside(number: int, call: str, arguments: list[Any]) -> None:
        try:
            link.send([number, "", calls.result().aside[call](*arguments)])
        except Exception as error:
            link.send([number, describe(error), None])

    threads = concurrent.futures.ThreadPoolExecutor(4)
    try:
        while (message := link.receive())[1] != "exit":
            if calls.done() and message[1] in calls.result().aside:
                threads.submit(aside, *message)
            else:
                inbox.put(message)
        os._exit(message[2][0])
    finally:
        os._exit(1)


def run_node(host: str, port: int, node: int) -> None:
    """Starts the ranks of a machine other than the first, and waits for their end."""
    _, size, nodes = _workers(process_group.dial(host, port))
    if not 0 < node < nodes:
        raise PacelineError(f"--node-rank must be from 1 to {nodes - 1}")
    each = size // nodes
    ranks = [
        RankInfo(node * each + local, size, local, host, port).start() for local in range(each)
    ]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The first node drains, and then ends them.
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        time.sleep(0.2)
    if any(statuses):
        raise PacelineError("a rank failed or was lost: see the first node's log")


def _workers(store: dist.Store) -> list[int]:
    """Rank 0's port, and how many ranks and nodes there are."""
    try:
        return list(map(int, store.get("team").split()))
    except dist.DistError:
        raise PacelineError("rank 0 did not come to the rendezvous") from None
