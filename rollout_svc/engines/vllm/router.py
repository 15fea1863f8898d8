"""Qwen3-MoE's router, which vLLM would round to the model's dtype, or even quantise."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models import qwen3_moe


class _Router(ReplicatedLinear):
    def __init__(self, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options | {"quant_config": None})

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return F.linear(hidden.float(), self.weight.float()), None


def score_in_float32() -> None:
    """Before the model is built, as CUDA graphs are captured then."""
    qwen3_moe.ReplicatedLinear = _Router
