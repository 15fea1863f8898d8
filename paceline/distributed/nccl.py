"""Prepares what NCCL and gloo need before a group is formed."""

import logging
import os
from datetime import timedelta

import torch.distributed as dist

from paceline.net.address import listen

log = logging.getLogger(__name__)

BACKLOG = 1024

# In torch 2.11 the flight recorder can crash when two groups begin at once, on two threads.
# It reads this as the first group of any kind is made.
os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")


def prepare_nccl(*, on_loopback: bool, host_id: str = "", spans_nodes: bool = False) -> None:
    """Decides all of NCCL's environment, before its first use. The user's own values win.

    NCCL refuses two ranks on one GPU unless their `host_id` differs. `spans_nodes` is for a
    replica on several machines, whether or not it shares them with the trainer.
    """
    wanted = {
        "NCCL_CUMEM_ENABLE": "1",  # Both ends of a refit must agree, and vLLM has its own idea.
        "NCCL_SOCKET_NTHREADS": "4",  # With the next, thrice the TCP rate.
        "NCCL_NSOCKS_PERTHREAD": "2",
        "NCCL_HOSTID": host_id and f"paceline-{host_id}",
        "NCCL_SOCKET_IFNAME": "lo" if on_loopback else "",
        # Otherwise the refit's group fails in transport/nvls.cc.
        "NCCL_NVLS_ENABLE": "0" if spans_nodes else "",
    }
    if os.environ.get("NCCL_HOSTID", "").startswith("paceline-"):  # A parent's, not the user's.
        del os.environ["NCCL_HOSTID"]
    settings = []
    for name, value in wanted.items():
        if value:
            origin = " (yours)" if name in os.environ else ""
            settings.append(f"{name}={os.environ.setdefault(name, value)}{origin}")
    log.info("For NCCL: %s", ", ".join(settings))


def host_store(host: str, timeout: float, port: int = 0) -> dist.TCPStore:
    """Returns a rendezvous on `host` alone, where torch would listen on every interface."""
    listener = listen(host, port, BACKLOG)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
