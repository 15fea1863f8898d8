"""Finds the device that this process computes on, and manages its streams and memory."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def gpu_uuid(device: torch.device) -> str:
    """Returns an id that is the same in every process that uses this GPU, or nothing for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def describe_device() -> dict[str, str]:
    """Returns where this rank computes, as the fields of a `Device` message."""
    device = default_device()
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return {"host": socket.gethostname(), "gpu": gpu, "uuid": gpu_uuid(device)}


@functools.cache
def claim_gpu(uuid: str) -> bool:
    """Returns whether no other process here has a claim. One lasts until its process ends."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0paceline-gpu-{uuid}")  # A name in no file system, so none is left over.
        except OSError:
            return False
        claim.detach()
    return True


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copies an array without waiting for the device's queued work. Integers become int64."""
    tensor = torch.tensor(array, dtype=torch.long if array.dtype.kind == "i" else None)
    return tensor.to(device, non_blocking=True)


class HostCopy:
    """Copies tensors to the host once the work queued so far is done, and before any later work."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._copies = {name: one.to("cpu", non_blocking=True) for name, one in tensors.items()}
        is_gpu = any(one.is_cuda for one in tensors.values())
        self._copied = torch.cuda.current_stream().record_event() if is_gpu else None

    def wait(self) -> dict[str, np.ndarray]:
        if self._copied:
            self._copied.synchronize()
        return {name: one.numpy() for name, one in self._copies.items()}


def synchronize(device: torch.device) -> None:
    """Waits for this thread's stream alone: another may be stuck in a collective."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextlib.contextmanager
def one_cpu_thread() -> Iterator[None]:
    """Runs tiny operations without OpenMP, whose threads wait on one another at each of them. On a
    busy machine, that turns seconds into minutes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@functools.cache
def _side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_stream(device: torch.device, purpose: str) -> contextlib.AbstractContextManager[Any]:
    """Lets work overlap with the model's. A stream is reused: each keeps its own memory pool."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.stream(_side_stream(device, purpose))


@contextlib.contextmanager
def expandable_segments() -> Iterator[None]:
    """Turns on expandable segments, without which torch caches blocks for every tensor size.

    It is not left on, as such memory has no CUDA IPC handle. The user's own settings win.
    """
    is_chosen = os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    if is_chosen or not torch.cuda.is_available():
        yield
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
