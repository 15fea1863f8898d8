"""Defines the optimizer that both learners use."""

from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch import Tensor

from paceline.config.trainer import TrainerConfig
from paceline.models.blocks import Block

MOMENTS = ("exp_avg", "exp_avg_sq")
SLOTS = ("weights", *MOMENTS)

Locate = Callable[[str, Tensor], Iterable[Block]]
"""Takes a master's name and a tensor like it, and says where that lies in the whole model."""


class AdamW(torch.optim.AdamW):
    """Updates named fp32 master weights, with state that exists from the start."""

    def __init__(
        self, masters: dict[str, Tensor], parameters: dict[str, Tensor], settings: TrainerConfig
    ) -> None:
        """Takes masters that may be flat shards, and the parameters that have their true axes."""
        matrices = [master for name, master in masters.items() if parameters[name].ndim > 1]
        vectors = [master for name, master in masters.items() if parameters[name].ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        super().__init__(groups, lr=settings.lr, betas=settings.betas, fused=True)
        self._masters, self._max_norm = masters, settings.max_grad_norm
        for master in masters.values():
            self.state[master] = {moment: torch.zeros_like(master) for moment in MOMENTS}
            self.state[master]["step"] = master.new_zeros(())

    def average_and_clip(self, total_norm: float, loss_denominator: int, lr: float | None) -> float:
        """Divides summed gradients by `loss_denominator` and clips. Returns the unclipped norm."""
        for group in self.param_groups:
            group["lr"] = self.defaults["lr"] if lr is None else lr
        norm = total_norm / max(loss_denominator, 1)
        scale = min(1.0, self._max_norm / (norm + 1e-6)) / max(loss_denominator, 1)
        torch._foreach_mul_([cast(Tensor, m.grad) for m in self._masters.values()], scale)
        return norm

    def tensors(self) -> Iterator[Tensor]:
        return (self._slot(slot, name) for name in self._masters for slot in SLOTS)

    def blocks(self, locate: Locate, with_updates: bool) -> Iterator[Block]:
        """Yields views of the master weights and the moments, and perhaps the count of updates."""
        if with_updates:
            yield Block.whole("updates", next(iter(self.state.values()))["step"])
        for slot in SLOTS:
            for name in self._masters:
                for block in locate(name, self._slot(slot, name)):
                    yield block._replace(name=f"{slot}/{block.name}")

    def load_blocks(self, locate: Locate, fill: Callable[[Block], None]) -> None:
        for block in self.blocks(locate, with_updates=True):
            fill(block)
        first, *others = self.state.values()
        for state in others:
            state["step"].copy_(first["step"])

    def _slot(self, slot: str, name: str) -> Tensor:
        master = self._masters[name]
        return master.detach() if slot == "weights" else self.state[master][slot]
