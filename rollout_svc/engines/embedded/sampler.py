"""Samples a batch whose rows have different settings, without reading anything on the host."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from paceline.config.sampling import MAX_TOP_K
from rollout_svc.engines.base import Request
from rollout_svc.engines.sampling import sample_inverse_cdf
from rollout_svc.engines.sampling_params import MAX_TOP_LOGPROBS


class SamplingPlan(NamedTuple):
    """The work that some row of a batch needs beyond a plain draw. Each plan has its own graph."""

    top_k: int = 0
    """The likeliest tokens to sort, which is at least every row's top-k."""
    returns_top_k_ids: bool = False
    top_logprobs: int = 0

    @classmethod
    def of(cls, requests: Iterable[Request], vocab_size: int) -> Self:
        widest, returns_top_k_ids, top_logprobs = 0, False, 0
        for request in requests:
            top_k, top_p = filters(request, vocab_size)
            if top_k < vocab_size or top_p < 1 or request.returns_top_k_ids:
                widest = max(widest, top_k)
            returns_top_k_ids |= request.returns_top_k_ids
            if request.params.top_logprobs:
                top_logprobs = min(MAX_TOP_LOGPROBS, vocab_size)
        if widest:  # Rounding up bounds the number of graphs.
            widest = 1 << (widest - 1).bit_length() if widest <= MAX_TOP_K else vocab_size
        return cls(min(widest, vocab_size), returns_top_k_ids, top_logprobs)


def filters(request: Request, vocab_size: int) -> tuple[int, float]:
    """Returns the top-k and top-p that apply to a request. Neither applies to a greedy one."""
    params = request.params
    if not params.temperature:
        return vocab_size, 1.0
    return min(params.top_k or vocab_size, vocab_size), params.top_p


def sample(
    plan: SamplingPlan,
    logits: Tensor,
    temperatures: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    uniforms: Tensor,
) -> dict[str, Tensor]:
    """Returns each row's token and logprob, and what else the plan reports, by name."""
    results = {}
    if plan.top_k or plan.top_logprobs:
        logits, temperatures = logits / temperatures[:, None], torch.ones_like(temperatures)
    if plan.top_k:
        top, ids = logits.topk(plan.top_k)
        top.masked_fill_(torch.arange(plan.top_k, device=top.device) >= top_k[:, None], -torch.inf)
        probs, limit = top.softmax(1), torch.where(top_p < 1, top_p, torch.inf)
        top.masked_fill_(probs.cumsum(1) - probs >= limit[:, None], -torch.inf)
        is_filtered = (top_k < logits.shape[1]) | (top_p < 1)
        filtered = torch.full_like(logits, -torch.inf).scatter_(1, ids, top)
        logits = torch.where(is_filtered[:, None], filtered, logits)
        if plan.returns_top_k_ids:
            results["top_k_ids"] = torch.where(top.isfinite(), ids, -1).int()
    tokens, logprobs = sample_inverse_cdf(logits, temperatures, uniforms)
    if plan.top_logprobs:
        table = logits.log_softmax(1)
        results["top_logprobs"], results["top_ids"] = table.topk(plan.top_logprobs)
        logprobs = table.gather(1, tokens[:, None])[:, 0]  # So that the two agree to the last bit.
    return results | {"tokens": tokens, "logprobs": logprobs}
