"""Moves tensors to the host and back."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

_PIECE_BYTES = 16 << 20
"""The size of each copy, as torch rounds pinned memory up to a power of two, and caches it."""


class Offloader:
    """Frees and refills tensors' storage in place, so every reference to them stays valid."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._offloaded: list[tuple[UntypedStorage, int, list[Tensor | None]]] = []

    def offload(self) -> None:
        """Moves each storage to the host, once. No tensor may be used before `restore`."""
        for tensor in self._tensors():
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.resizable():
                copies = [_on_host(piece) for piece in _pieces(storage)]
                self._offloaded.append((storage, storage.nbytes(), copies))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Moves back to the device whatever `offload` moved."""
        while self._offloaded:
            storage, size, copies = self._offloaded[-1]
            storage.resize_(size)
            for piece, copy in zip(_pieces(storage), copies, strict=True):
                piece.zero_() if copy is None else piece.copy_(copy)
            self._offloaded.pop()


def _pieces(storage: UntypedStorage) -> tuple[Tensor, ...]:
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.split(_PIECE_BYTES)


def _on_host(piece: Tensor) -> Tensor | None:
    """Returns a copy on the host, or None for zeros, which gradients are between steps."""
    if not piece.any():
        return None
    return torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda).copy_(piece)
