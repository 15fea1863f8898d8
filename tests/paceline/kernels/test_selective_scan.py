"""The first Mamba's recurrence, against Transformers' own."""

import inspect

import torch
from transformers.models.mamba import modeling_mamba

from paceline.kernels.selective_scan import selective_scan


def test_outputs_states_and_gradients_match_transformers():
    stock = inspect.unwrap(modeling_mamba.mamba_selective_scan)  # Building a Mamba wraps it.
    torch.manual_seed(0)
    x, dt, z, B, C = *torch.randn(3, 2, 6, 9), *torch.randn(2, 2, 4, 9)
    given = x, dt, -torch.rand(6, 4), B, C, torch.randn(6), z, torch.randn(6)
    leaves, results = [tensor.clone().requires_grad_() for tensor in given], []
    for scan in selective_scan, stock:
        out, state = scan(*leaves, delta_softplus=True, return_last_state=True)
        results.append([out, state, *torch.autograd.grad(out.square().sum(), leaves)])
    assert all((a - b).norm() < 1e-5 * b.norm() for a, b in zip(*results, strict=True))
