"""Brings a rank into torch's default group, which the ranks of one service share."""

import json
import os
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from paceline.distributed.nccl import prepare_nccl
from paceline.distributed.rank_info import RankInfo
from paceline.distributed.rendezvous import own_host
from paceline.net.address import is_loopback
from paceline.torch_utils.devices import describe_device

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


def select_gpu() -> None:
    """Makes this rank's GPU the calling thread's. A new thread would open a context on GPU 0."""
    if torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def join(store: dist.Store, rank: RankInfo, network: Network) -> None:
    network.prepare(rank.rank, rank.local_rank)
    os.environ.update(rank.env)
    if gpus := torch.cuda.device_count():
        os.environ["LOCAL_RANK"] = str(rank.local_rank % gpus)  # vLLM takes it for the GPU.
    select_gpu()
    store.set(f"device-{rank.rank}", json.dumps(describe_device()))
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


def devices(store: dist.Store, size: int) -> list[dict[str, str]]:
    """Returns what each rank said of its device as it joined."""
    return [json.loads(store.get(f"device-{rank}")) for rank in range(size)]


def _interface_towards(rank: RankInfo) -> str | None:
    if is_loopback(rank.host):
        return "lo"
    own = own_host(rank.host)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if own in (a.address for a in found)), None)
