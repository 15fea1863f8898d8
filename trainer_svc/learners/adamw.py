"""AdamW over named fp32 master weights, with state that exists from the start."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from paceline.config import schema

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(torch.optim.AdamW):
    def __init__(self, masters: dict[str, Tensor], settings: schema.Trainer) -> None:
        matrices = [master for master in masters.values() if master.ndim > 1]
        vectors = [master for master in masters.values() if master.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        super().__init__(groups, lr=settings.lr, betas=settings.betas, fused=True)
        self._masters, self._max_norm = masters, settings.max_grad_norm
        for master in masters.values():
            self.state[master] = {moment: torch.zeros_like(master) for moment in MOMENTS}
            self.state[master]["step"] = master.new_zeros(())

    def prepare(self, summed_norm: float, divisor: int, lr: float | None) -> float:
        """Turns summed gradients into their clipped mean. Returns the unclipped norm."""
        for group in self.param_groups:
            group["lr"] = self.defaults["lr"] if lr is None else lr
        norm = summed_norm / max(divisor, 1)
        scale = min(1.0, self._max_norm / (norm + 1e-6)) / max(divisor, 1)
        torch._foreach_mul_([cast(Tensor, m.grad) for m in self._masters.values()], scale)
        return norm

    def slots(self) -> Iterator[tuple[str, str, Tensor]]:
        """(slot, name, tensor) for all that a checkpoint needs, but `updates`."""
        for name, master in self._masters.items():
            yield "weights", name, master.detach()
            yield from ((moment, name, self.state[master][moment]) for moment in MOMENTS)

    @property
    def updates(self) -> Tensor:
        return next(iter(self.state.values()))["step"]

    @updates.setter
    def updates(self, count: Tensor) -> None:
        for state in self.state.values():
            state["step"].copy_(count)
