"""From logits to tokens, for every engine that has no sampler to be trusted with it."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.torch_utils.devices import to_device
from rollout_svc.engines.base import Sample

_BLOCK = 128


def draw(logits: Tensor, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """A token and its logprob for each row. Notes what else its request wants of the row."""
    temperatures = np.array([sample.request.temperature or 1 for sample in samples], np.float32)
    logits = logits / to_device(temperatures, logits.device)[:, None]  # Gives float32.
    start = 0
    for _, run in itertools.groupby(samples, _narrowing):
        alike = list(run)
        _narrow(logits[start : (start := start + len(alike))], alike)
    uniforms = [sample.rng.random() if sample.request.temperature else -1 for sample in samples]
    return pick(logits, uniforms)


def append(samples: Sequence[Sample], tokens: Tensor, logprobs: Tensor) -> list[Sample]:
    """Returns those that finished."""
    drawn = zip(samples, tokens.tolist(), logprobs.tolist(), strict=True)
    return [sample for sample, token, logprob in drawn if sample.append(token, logprob)]


def pick(logits: Tensor, uniforms: list[float]) -> tuple[Tensor, Tensor]:
    """By inverse CDF, which is far cheaper than torch.multinomial. A negative number is greedy.

    It finds a block of ids and then the id in it, so no running sum spans the vocabulary.
    """
    logprobs, rows = logits.log_softmax(1), torch.arange(len(uniforms), device=logits.device)
    shares, spare = logprobs.exp(), -logits.shape[1] % _BLOCK
    blocks = (F.pad(shares, (0, spare)) if spare else shares).unflatten(1, (-1, _BLOCK))
    points = to_device(np.array(uniforms, np.float64), logits.device)[:, None]
    block, within = _locate(blocks.sum(2), points)
    tokens = block * _BLOCK + _locate(blocks[rows, block[:, 0]], within)[0]
    tokens.clamp_(max=logits.shape[1] - 1)
    if min(uniforms) < 0:
        tokens = torch.where(points < 0, logits.argmax(1, keepdim=True), tokens)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _locate(shares: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the share in which a point from 0 to 1 falls, and how far into it."""
    ends = shares.cumsum(1, dtype=torch.float64)
    points = points.clamp(0, 1 - 1e-12) * ends[:, -1:]
    # A row of NaNs has no such share. Its logprob will tell.
    index = torch.searchsorted(ends, points, right=True).clamp_(max=ends.shape[1] - 1)
    return index, 1 - (ends.gather(1, index) - points) / shares.gather(1, index)


def _narrowing(sample: Sample) -> tuple[int, float, bool, int]:
    request = sample.request
    top = (request.top_k, request.top_p) if request.temperature else (0, 1.0)
    return *top, request.wants_kept, request.alternatives


def _narrow(logits: Tensor, samples: list[Sample]) -> None:
    """Applies top-k and top-p in place, to rows that have the same settings."""
    (top_k, top_p, wants_kept, alternatives), size = _narrowing(samples[0]), logits.shape[1]
    if top_k or top_p < 1:
        top, ids = logits.topk(min(top_k or size, size))
        if top_p < 1:
            shares = top.softmax(1)
            top.masked_fill_(shares.cumsum(1) - shares >= top_p, -torch.inf)
        logits.fill_(-torch.inf).scatter_(1, ids, top)
        if wants_kept:
            counts, table = top.isfinite().sum(1).tolist(), ids.int().cpu().numpy()
            for sample, row, count in zip(samples, table, counts, strict=True):
                sample.kept.append(row[:count])
    if alternatives:
        top, ids = logits.log_softmax(1).topk(min(alternatives, size))
        for sample, *row in zip(samples, ids.tolist(), top.tolist(), strict=True):
            sample.alternatives.append(list(zip(*row, strict=True)))
