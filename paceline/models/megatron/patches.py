"""Patches Megatron-Core 0.21 so that a model can be built. The engines have their own patches."""

from types import SimpleNamespace

import torch
from megatron.core.tensor_parallel import layers
from torch import Tensor


def provide_gradient_kernel() -> None:
    """Stands in for Apex's gradient accumulation kernel, which few have built.

    It can go once Megatron's `gradient_accumulation_fusion` falls back to torch.
    """
    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add_gradient)
        layers._grad_accum_fusion_available = True


def _add_gradient(inputs: Tensor, gradient: Tensor, total: Tensor) -> None:
    """Adds a linear layer's weight gradient straight into its float32 sum."""
    if inputs.is_cuda and inputs.dtype != total.dtype:
        torch.addmm(total, gradient.T, inputs, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(gradient.T.float(), inputs.float())
