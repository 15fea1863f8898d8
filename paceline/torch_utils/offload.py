"""Moves tensors off their device and back, under everything that refers to them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

_PIECE_BYTES = 16 << 20
"""torch rounds pinned memory up to a power of two, and keeps it for the next turn."""


class Offloader:
    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._away: list[tuple[UntypedStorage, int, list[Tensor | None]]] = []

    def offload(self) -> None:
        """Views of one buffer move as that buffer. None may be used before `restore`."""
        for tensor in self._tensors():
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.resizable():
                copies = [_on_host(piece) for piece in _pieces(storage)]
                self._away.append((storage, storage.nbytes(), copies))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Does nothing if nothing is away."""
        while self._away:
            storage, size, copies = self._away[-1]
            storage.resize_(size)
            for piece, copy in zip(_pieces(storage), copies, strict=True):
                piece.zero_() if copy is None else piece.copy_(copy)
            self._away.pop()


def _pieces(storage: UntypedStorage) -> tuple[Tensor, ...]:
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.split(_PIECE_BYTES)


def _on_host(piece: Tensor) -> Tensor | None:
    """None for zeros, which is what gradients are between steps."""
    if not piece.any():
        return None
    return torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda).copy_(piece)
