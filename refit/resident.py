"""Lays a model's frozen weights out in one buffer, which another process can then compute with."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.models.hf import named_weights
from paceline.models.weights import Weights
from refit.flatten import views
from refit.plan import BUCKET_ALIGNMENT, Plan


def frozen_plan(weights: Weights, bucket_size: int, shares: int = 1) -> Plan:
    """Puts matrices first, so that q, k and v lie side by side, and are merged without a copy."""
    return Plan.of(sorted(weights, key=lambda named: named[1].ndim < 2), bucket_size, shares)


def allocate_in_one_buffer(model: Any, device: torch.device) -> Tensor:
    """Gives memory to a model whose parameters are on the meta device, as `frozen_plan` says."""
    tensors = dict(named_weights(model))
    plan = frozen_plan(tensors.items(), BUCKET_ALIGNMENT)
    flat = torch.zeros(plan.size, dtype=torch.uint8, device=device)
    for name, view in views(plan, flat):
        if isinstance(tensor := tensors[name], nn.Parameter):
            torch.utils.swap_tensors(tensor, nn.Parameter(view, False))
        else:
            tensor.data = view.copy_(tensor)
    return flat
