"""Moves tensors off their device and back, under everything that refers to them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage


class Offloader:
    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._away: list[tuple[UntypedStorage, Tensor]] = []

    def offload(self) -> None:
        """Views of one buffer move as that buffer. None may be used before `restore`."""
        for tensor in self._tensors():
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.resizable():
                # Not pinned: torch would round each size up to a power of two, and never free it.
                self._away.append((storage, _bytes(storage).to("cpu", copy=True)))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Does nothing if nothing is away."""
        while self._away:
            storage, copy = self._away[-1]
            storage.resize_(len(copy))
            _bytes(storage).copy_(copy)
            self._away.pop()


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
