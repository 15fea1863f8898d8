"""Broadcasts over dedicated NCCL or gloo groups, outside torch's default group."""

import concurrent.futures
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.distributed.socket_channel import make_sendable
from paceline.errors import PacelineError
from paceline.net.address import join_address, local_host_towards
from paceline.torch_utils.devices import side_stream, synchronize
from refit.plan import bucket_sizes

BUFFERS = 2
_POLL_SECONDS = 0.0005

_Key = tuple[int, int]
"""The share and the turn of a part."""


@dataclass(frozen=True)
class Group:
    """Says where the trainer, which is rank 0, meets some replicas, and which member this is."""

    name: str
    backend: str
    host: str
    port: int
    rank: int
    size: int
    timeout: float


make_sendable(Group)


class Communicator:
    """Is one process's end of a `Group`. Every wait has a deadline and ends at `abort`.

    Each part has a process group of its own: the trainer's rank that keeps it, and one rank of
    each replica. It is formed on first use, so that a receiver never waits in two at once.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group = group
        self.on_abort: Callable[[], None] = lambda: None
        self._device = device if group.backend == "nccl" else torch.device("cpu")
        self._aborted = threading.Event()
        self._buffers: list[Tensor] = []
        self._formed: dict[_Key, concurrent.futures.Future[None]] = {}
        # gloo's destructor waits for abandoned work, so it must run on the group's own thread.
        # Others reach a backend under its lock alone, and keep no reference to it.
        self._backends: dict[_Key, Any] = {}
        self._locks: dict[_Key, threading.Lock] = {}

    @property
    def is_alive(self) -> bool:
        return not self._aborted.is_set()

    def abort(self) -> None:
        self._aborted.set()
        self.on_abort()

    def send(self, share: int, turn: int, data: Tensor, bucket_size: int) -> None:
        is_to_gpu = self._device.type == "cuda"  # A copy to the host must be waited for.
        with side_stream(self._device, "broadcast"), self._abort_on_error():
            buckets = (b.to(self._device, non_blocking=is_to_gpu) for b in data.split(bucket_size))
            deque(self._broadcast_all((share, turn), buckets), 0)

    def buckets(
        self, share: int, parts: Sequence[int], bucket_size: int, into: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Yields a share's buckets from two buffers of its own, or else as slices of `into`.

        gloo cannot be interrupted, so a peer that wakes from a freeze may still finish an abandoned
        broadcast. After an error, `into` must therefore never be used again.
        """
        with self._abort_on_error():
            for turn, size in enumerate(parts):
                if into is None:
                    lengths = enumerate(bucket_sizes(size, bucket_size))
                    buffers = (self._buffer(n, bucket_size)[:length] for n, length in lengths)
                else:
                    buffers, into = (b for b in into[:size].split(bucket_size)), into[size:]
                yield from self._broadcast_all((share, turn), buffers)

    def _buffer(self, index: int, size: int) -> Tensor:
        if not self._buffers or len(self._buffers[0]) != size:
            self._buffers = list(torch.empty(BUFFERS, size, dtype=torch.uint8, device=self._device))
        return self._buffers[index % BUFFERS]

    def _broadcast_all(self, key: _Key, buckets: Iterator[Tensor]) -> Iterator[Tensor]:
        """Yields each bucket once it is across, while the next is under way."""
        self._join(key)
        in_flight: deque[tuple[Any, Tensor]] = deque()
        for bucket in buckets:
            if len(in_flight) == BUFFERS:
                yield self._finish(*in_flight.popleft())
            with self._locks[key]:
                if key not in self._backends:
                    raise PacelineError("the broadcast was aborted")
                in_flight.append((self._backends[key].broadcast(bucket, 0), bucket))
        for work, bucket in in_flight:
            yield self._finish(work, bucket)

    def _finish(self, work: Any, bucket: Tensor) -> Tensor:
        # With a dead peer this can report success. Only the checksum commits a version.
        self._poll(work.is_completed, "a bucket's broadcast")
        work.wait()
        return bucket

    def _join(self, key: _Key) -> None:
        if key not in self._formed:
            self._formed[key], self._locks[key] = concurrent.futures.Future(), threading.Lock()
            # Forming blocks and cannot be interrupted, so it gets a thread that can be left behind.
            threading.Thread(
                target=self._run, args=[key], name=self.group.name, daemon=True
            ).start()
        self._poll(self._formed[key].done, "forming the group")
        self._formed[key].result()

    def _poll(self, is_done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + self.group.timeout
        while self.is_alive and not is_done():
            if time.monotonic() > deadline:
                raise PacelineError(f"{what} took over {self.group.timeout:g} s")
            time.sleep(_POLL_SECONDS)
        if not self.is_alive:
            raise PacelineError("the broadcast was aborted")

    @contextlib.contextmanager
    def _abort_on_error(self) -> Iterator[None]:
        """Ends the group if a transfer ends early, as that leaves the ranks out of step."""
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _run(self, key: _Key) -> None:
        try:
            self._backends[key] = backend = self._form("{}-{}-{}".format(self.group.name, *key))
        except Exception as error:
            self._formed[key].set_exception(error)
            return
        self._formed[key].set_result(None)
        self._aborted.wait()
        # Abort, never destroy: destroying waits for peers that may be dead.
        backend.abort()
        with self._locks[key]:
            del self._backends[key]

    def _form(self, name: str) -> Any:
        group, backends = self.group, vars(dist)
        timeout = timedelta(seconds=group.timeout)
        store = dist.PrefixStore(name, dist.TCPStore(group.host, group.port, timeout=timeout))
        if self._device.type == "cpu":
            gloo, host = backends["ProcessGroupGloo"], join_address(group.host, group.port)
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=local_host_towards(host))]
            options._timeout = 2 * timeout
            return gloo(store, group.rank, group.size, options)
        torch.cuda.set_device(self._device)  # A new thread would open a context on GPU 0.
        # By default, torch's watchdog answers a dead peer by killing this process.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        options = backends["ProcessGroupNCCL"].Options()
        options._timeout, options.group_name = 10 * timeout, name
        backend = backends["ProcessGroupNCCL"](store, group.rank, group.size, options)
        with side_stream(self._device, "form"):
            # NCCL connects during its first collective, and blocks the caller while it does.
            hello = torch.zeros(1, device=self._device)
            synchronize(self._device)
            backend.broadcast(hello, 0)
        return backend


class Communicators:
    """Keeps a rank's communicators by name. An abort may overtake the call that it is to end."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._by_name: dict[str, Communicator | None] = {}

    def get(self, group: Group) -> Communicator:
        with self._lock:
            found = self._by_name.setdefault(group.name, Communicator(group, self._device))
        if not found:
            raise PacelineError("the broadcast was aborted")
        return found

    def abort(self, name: str) -> None:
        with self._lock:
            found, self._by_name[name] = self._by_name.get(name), None
        if found:
            found.abort()
