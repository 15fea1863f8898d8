"""Gives a learner the adapters that its run starts from."""

import contextlib
import functools
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from paceline.config import Config
from paceline.models.blocks import Block
from paceline.models.lora.layout import AdapterLayout, B
from paceline.models.lora.peft_folder import read_adapters


class InitialAdapters:
    """Fills the blocks of a learner's master weights, with the same values however it is split."""

    def __init__(self, config: Config, layout: AdapterLayout) -> None:
        self._seed, self._shapes = config.run.seed, layout.shapes
        self._saved = read_adapters(config.lora.start, layout) if config.lora.start else {}
        self._whole = functools.lru_cache(1)(self._make)  # Blocks of one tensor come in a row.

    def fill(self, block: Block) -> None:
        slot, _, name = block.name.partition("/")
        if slot == "weights":
            block.values.copy_(self._whole(name)[block.where])

    def _make(self, name: str) -> Tensor:
        """Returns the factor from `lora.start`, or else a fresh one, drawn as peft draws it."""
        if name in self._saved:
            return self._saved[name]
        factor = torch.zeros(self._shapes[name])
        if name.endswith(B):
            return factor
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        bound = factor.shape[-1] ** -0.5
        return factor.uniform_(-bound, bound, generator=generator)


class ReferenceAdapters:
    """Keeps a copy of a model's adapters as they are now, which is all that the KL needs."""

    def __init__(self, factors: list[Tensor]) -> None:
        self._factors, self.copies = factors, [factor.detach().clone() for factor in factors]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Makes the model compute with the copy for a while. No backward pass may be pending."""
        trained = [factor.detach().clone() for factor in self._factors]
        self._assign(self.copies)
        try:
            yield
        finally:
            self._assign(trained)

    @torch.no_grad()
    def _assign(self, values: list[Tensor]) -> None:
        torch._foreach_copy_(self._factors, values)
