"""Brings a rank into torch's default group, which the ranks of one service share."""

import os
import tempfile
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from paceline.distributed.nccl import prepare_nccl
from paceline.distributed.rank_info import START_SECONDS, RankInfo
from paceline.errors import PacelineError, first_line
from paceline.net.address import is_loopback, join_address, local_host_towards, reachable_host

COLLECTIVE_SECONDS = 1800
"""A rank has this long to reach a collective, as it may first download or load a model."""


@dataclass(frozen=True)
class Network:
    """Holds the network settings on which the ranks of one service agree."""

    name: str
    """It is unique to this start of the service."""
    on_loopback: bool
    shares_gpus: bool
    spans_nodes: bool

    def prepare(self, rank: int = 0, local_rank: int = 0) -> None:
        gpus = torch.cuda.device_count()
        oversubscription = local_rank // gpus if gpus else 0  # Ranks may outnumber GPUs.
        # Ranks on different GPUs of one machine keep one id, and with it NVLink.
        needs_own_id = self.shares_gpus or self.spans_nodes or oversubscription
        host_id = f"{self.name}-{rank - local_rank}-{oversubscription}" if needs_own_id else ""
        prepare_nccl(on_loopback=self.on_loopback, host_id=host_id, spans_nodes=self.spans_nodes)


def private_file() -> int:
    """Returns the descriptor of a file with no name, which no other user can open.

    It must stay open, as a store in it lasts as long as the process.
    """
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        return os.dup(file.fileno())


def file_store(descriptor: int) -> dist.Store:
    """Returns a rendezvous for the processes that share a `private_file`."""
    store = dist.FileStore(f"/proc/self/fd/{descriptor}")
    store.set_timeout(timedelta(seconds=START_SECONDS))
    return store


def dial(host: str, port: int) -> dist.Store:
    try:
        patience = timedelta(seconds=START_SECONDS)
        return dist.TCPStore(host, port, timeout=patience, wait_for_workers=False)
    except dist.DistError as error:
        address = join_address(host, port)
        raise PacelineError(f"no rendezvous at {address}: {first_line(error)}") from None


def join(store: dist.Store, rank: RankInfo, network: Network) -> None:
    network.prepare(rank.rank, rank.local_rank)
    os.environ.update(rank.env)
    if gpus := torch.cuda.device_count():
        os.environ["LOCAL_RANK"] = str(rank.local_rank % gpus)  # vLLM takes it for the GPU.
        torch.cuda.set_device(rank.local_rank % gpus)
    if interface := _interface_towards(rank):
        # gloo would use the host's name, which often stands for loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    dist.init_process_group(
        "nccl" if gpus else "gloo",
        store=dist.PrefixStore("default", store),
        rank=rank.rank,
        world_size=rank.world_size,
        timeout=timedelta(seconds=COLLECTIVE_SECONDS),
    )


def _interface_towards(rank: RankInfo) -> str | None:
    if is_loopback(rank.host):
        return "lo"
    own = local_host_towards(join_address(rank.host, rank.port))
    own = reachable_host("0.0.0.0") if is_loopback(own) else own
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if own in (a.address for a in found)), None)
