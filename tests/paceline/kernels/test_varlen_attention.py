"""Attention over a flat batch, against whole score matrices. A GPU runs flash in bfloat16."""

import numpy as np
import pytest
import torch

from paceline.kernels import attention
from paceline.kernels.attention import AttentionOptions
from paceline.kernels.varlen_attention import AttentionMetadata
from tests.support.models import DEVICE

PATHS = [np.arange(23), np.r_[0:9, 23:30], np.arange(30, 33)]  # The first two begin alike.


def whole_matrices(q, k, v, options):
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    for path in PATHS:
        keys, values = (t[path].repeat_interleave(2, 1) for t in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[path], keys) * options.scale
        if options.soft_cap:
            scores = options.soft_cap * (scores / options.soft_cap).tanh()
        behind = np.subtract.outer(range(len(path)), range(len(path)))
        is_seen = behind >= 0
        for span in options.bidirectional_spans:
            is_seen |= np.outer(*[np.isin(path, range(*span))] * 2)
        is_seen &= behind < (options.window or len(path))
        weights = scores.exp() * torch.tensor(is_seen, device=DEVICE)
        sinks = 0 if options.sinks is None else options.sinks.exp()[:, None, None]
        out[path] = torch.einsum("hqk,khd->qhd", weights / (weights.sum(2, True) + sinks), values)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("extra", ["", "soft_cap", "sinks", "bidirectional_spans"])
def test_outputs_and_gradients_match_whole_matrices(monkeypatch, dtype, window, extra):
    monkeypatch.setattr(attention, "_QUERIES_PER_BLOCK", 10)
    torch.manual_seed(0)
    shapes = (33, 4, 16), (33, 2, 16), (33, 2, 8), (4,)
    leaves = [torch.randn(shape).to(DEVICE, dtype).float().requires_grad_() for shape in shapes]
    extras = {"soft_cap": 1.5, "sinks": leaves[3], "bidirectional_spans": [(2, 7), (25, 29)]}
    options = AttentionOptions(0.3, window, **{extra: extras[extra]} if extra else {})
    found = AttentionMetadata.of(PATHS, DEVICE).attend(*(t.to(dtype) for t in leaves[:3]), options)
    results = [
        [out, *torch.autograd.grad(out.square().sum(), leaves[: 4 if extra == "sinks" else 3])]
        for out in (found.float(), whole_matrices(*leaves[:3], options))
    ]
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < (
            1e-5 if dtype == torch.float32 else 0.03
        ) * expected.norm()
