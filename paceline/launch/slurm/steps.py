"""Does the two small jobs that the scripts cannot do in bash."""

import contextlib
import time
from collections.abc import Iterable

from paceline.client import Client
from paceline.errors import CallError
from paceline.net import address

_POLL_SECONDS = 2


def free_address(peers: Iterable[str]) -> str:
    """Returns a free port, at this machine's address on the network that Slurm uses for `peers`."""
    host = _host_towards(peers)
    return address.join_address(host, address.free_port("::" if ":" in host else "0.0.0.0"))


def _host_towards(peers: Iterable[str]) -> str:
    for peer in peers:  # This node may be among them, and know its own name only as 127.0.1.1.
        with contextlib.suppress(OSError, ValueError):
            host = address.local_host_towards(address.join_address(peer, 1))
            if not address.is_loopback(host):
                return host
    return address.reachable_host("0.0.0.0")


def stop_when_deserted(trainer: str) -> None:
    """Stops a run once it has no replica. The end of the job is this wait's deadline."""
    with Client(trainer) as run:
        while True:
            with contextlib.suppress(CallError):  # The trainer may still be loading.
                if not run.status().replicas:
                    run.stop()
                    return
            time.sleep(_POLL_SECONDS)
