"""The device that this process computes on."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import psutil
import torch

F = TypeVar("F", bound=Callable[..., Any])


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def gpu_uuid(device: torch.device) -> str:
    """The same in every process that uses this GPU. Empty for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def synchronize(device: torch.device) -> None:
    """Waits for this thread's stream alone: another may be stuck in a collective."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@functools.cache
def _side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_stream(device: torch.device, purpose: str) -> contextlib.AbstractContextManager[Any]:
    """Lets work overlap with the model's. A stream is reused: each keeps its own memory pool."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.stream(_side_stream(device, purpose))


def fused_on_gpu(function: F) -> F:
    """Compiles `function` when its first argument is on a GPU. A CPU would only wait for gcc."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True))

    @functools.wraps(function)
    def wrapper(first: torch.Tensor, *rest: Any) -> Any:
        return (compiled() if first.is_cuda else function)(first, *rest)

    return cast(F, wrapper)
