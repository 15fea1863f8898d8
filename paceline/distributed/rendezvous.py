"""Opens and finds the store in which the ranks of one service meet."""

import functools
import os
import tempfile
import time
from datetime import timedelta

import torch.distributed as dist

from paceline.distributed.nccl import host_store
from paceline.distributed.rank_info import START_SECONDS
from paceline.errors import PacelineError, first_line
from paceline.net.address import is_loopback, join_address, local_host_towards, reachable_host

_KEY = "workers"


def own_host(host: str) -> str:
    """Returns this machine's address on the network of the rendezvous at `host`."""
    if is_loopback(host):
        return host
    try:
        own = local_host_towards(join_address(host, 1))
    except OSError as error:
        raise PacelineError(f"cannot reach the rendezvous at {host}: {error.strerror}") from None
    # The name of rank 0's machine may stand for loopback there, and nowhere else.
    return reachable_host("0.0.0.0") if is_loopback(own) else own


def leader_host(host: str) -> str:
    """Returns the address at which rank 0 listens, for any rank that was given `host`."""
    own = own_host(host)
    return own if is_loopback(local_host_towards(join_address(host, 1))) else host


@functools.cache
def open_at(host: str, port: int) -> dist.Store:
    """Opens the rendezvous on rank 0. Call it before slow work: ranks wait while it is open."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun is its host.
        return dial(host, port)
    try:
        return host_store(own_host(host), START_SECONDS, port)
    except OSError as error:
        address = join_address(host, port)
        raise PacelineError(f"cannot listen on {address}: {error.strerror}") from None


def dial(host: str, port: int) -> dist.Store:
    try:
        patience = timedelta(seconds=START_SECONDS)
        return dist.TCPStore(leader_host(host), port, timeout=patience, wait_for_workers=False)
    except dist.DistError as error:
        address = join_address(host, port)
        raise PacelineError(f"no rendezvous at {address}: {first_line(error)}") from None


def private_file() -> int:
    """Returns the descriptor of a file with no name, which no other user can open.

    It must stay open, as a store in it lasts as long as the process.
    """
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        return os.dup(file.fileno())


def in_file(descriptor: int) -> dist.Store:
    """Returns a rendezvous for the processes that share a `private_file`."""
    store = dist.FileStore(f"/proc/self/fd/{descriptor}")
    store.set_timeout(timedelta(seconds=START_SECONDS))
    return store


def invite(store: dist.Store, port: int, world_size: int, nodes: int) -> None:
    store.set(_KEY, f"{port} {world_size} {nodes}")


def wait_for_invitation(store: dist.Store) -> list[int]:
    """Returns what rank 0 gave to `invite`. It may first fetch a model, so this waits while it
    keeps answering."""
    try:
        while not store.check([_KEY]):
            time.sleep(0.1)
        return list(map(int, store.get(_KEY).split()))
    except dist.DistError:
        raise PacelineError("rank 0 has left the rendezvous: see its log") from None
