"""Broadcasts over a dedicated NCCL or gloo group, outside torch's default group."""

import concurrent.futures
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.errors import PacelineError
from paceline.torch_utils.devices import side_stream, synchronize
from refit.store import ByteSource
from refit.transports.base import bucket_sizes

BUFFERS = 2
_POLL_SECONDS = 0.0005


class Communicator:
    """Rank 0 sends and the others receive. Every wait has a deadline and ends at `abort`.

    Collectives touch only the group's own two buckets. gloo cannot be interrupted, so a peer that
    wakes from a freeze may still finish an abandoned one; it then writes where nobody looks.
    """

    def __init__(
        self,
        name: str,
        store: Callable[[], dist.Store],
        rank: int,
        size: int,
        device: torch.device,
        host: str,
        timeout: float,
    ) -> None:
        self.name, self._device, self._timeout = name, device, timeout
        self._aborted = threading.Event()
        self._buffers: list[Tensor] = []
        self._formed: concurrent.futures.Future[None] = concurrent.futures.Future()
        # gloo's destructor waits for abandoned work, so it must run on the group's own thread.
        # Others reach the backend under this lock alone, and keep no reference to it.
        self._backend: Any = None
        self._lock = threading.Lock()
        # Forming blocks and cannot be interrupted, so it gets a thread that can be left behind.
        arguments = store, rank, size, host
        threading.Thread(target=self._run, args=arguments, name=name, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return not self._aborted.is_set()

    def abort(self) -> None:
        self._aborted.set()

    def send(self, payload: ByteSource, bucket_size: int) -> None:
        with side_stream(self._device, "broadcast"), self._abort_on_error():
            in_flight: deque[Any] = deque()
            for index, bucket in enumerate(payload.split(bucket_size)):
                if len(in_flight) == BUFFERS:
                    self._finish(in_flight.popleft())
                buffer = self._buffer(index, bucket_size)[: len(bucket)]
                in_flight.append(self._broadcast(buffer.copy_(bucket, non_blocking=True)))
            for work in in_flight:
                self._finish(work)

    def buckets(self, size: int, bucket_size: int) -> Iterator[Tensor]:
        with self._abort_on_error():
            in_flight: deque[tuple[Any, Tensor]] = deque()
            for index, length in enumerate(bucket_sizes(size, bucket_size)):
                if len(in_flight) == BUFFERS:
                    yield self._arrived(*in_flight.popleft())
                buffer = self._buffer(index, bucket_size)[:length]
                in_flight.append((self._broadcast(buffer), buffer))
            for work, buffer in in_flight:
                yield self._arrived(work, buffer)

    def _buffer(self, index: int, size: int) -> Tensor:
        if not self._buffers or len(self._buffers[0]) != size:
            self._buffers = list(torch.empty(BUFFERS, size, dtype=torch.uint8, device=self._device))
        return self._buffers[index % BUFFERS]

    def _broadcast(self, buffer: Tensor) -> Any:
        self._poll(self._formed.done, "forming the group")
        self._formed.result()
        with self._lock:
            if self._backend is None:
                raise PacelineError("the broadcast was aborted")
            return self._backend.broadcast(buffer, 0)

    def _arrived(self, work: Any, buffer: Tensor) -> Tensor:
        self._finish(work)
        return buffer

    def _finish(self, work: Any) -> None:
        # With a dead peer this can report success. Only the checksum commits a version.
        self._poll(work.is_completed, "a bucket's broadcast")
        work.wait()

    def _poll(self, is_done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + self._timeout
        while self.is_alive and not is_done():
            if time.monotonic() > deadline:
                raise PacelineError(f"{what} took over {self._timeout:g} s")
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

    def _run(self, open_store: Callable[[], dist.Store], rank: int, size: int, host: str) -> None:
        try:
            store = open_store()
            self._backend = backend = self._form(store, rank, size, host)
        except Exception as error:
            self._formed.set_exception(error)
            return
        self._formed.set_result(None)
        self._aborted.wait()
        # Abort, never destroy: destroying waits for peers that may be dead.
        backend.abort()
        with self._lock:
            self._backend = None

    def _form(self, store: dist.Store, rank: int, size: int, host: str) -> Any:
        backends: Any = dist
        if self._device.type == "cpu":
            options = backends.ProcessGroupGloo._Options()
            options._devices = [backends.ProcessGroupGloo.create_device(hostname=host)]
            options._timeout = timedelta(seconds=2 * self._timeout)
            return backends.ProcessGroupGloo(store, rank, size, options)
        # By default, torch's watchdog answers a dead peer by killing this process.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=10 * self._timeout)
        options.group_name = self.name
        group = backends.ProcessGroupNCCL(store, rank, size, options)
        with side_stream(self._device, "form"):
            # NCCL connects during its first collective, and blocks the caller while it does.
            hello = torch.zeros(1, device=self._device)
            synchronize(self._device)
            group.broadcast(hello, 0)
        return group
