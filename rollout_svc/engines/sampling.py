"""Turns logits into tokens, for the embedded engine and for Megatron's."""

import itertools

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from paceline.torch_utils.compiling import fused_on_gpu
from paceline.torch_utils.devices import HostCopy, to_device
from rollout_svc.engines.base import Sample, StepOutput

_BLOCK = 128


class Draw:
    """Samples a token for each row of `logits`. Without reports, only `read` waits for the GPU."""

    def __init__(self, logits: Tensor, samples: list[Sample], broadcast: bool = False) -> None:
        """With `broadcast`, all ranks take rank 0's tokens."""
        self._output = output = StepOutput(samples)
        temperatures = np.array([s.request.params.temperature or 1 for s in samples], np.float32)
        logits = logits / to_device(temperatures, logits.device)[:, None]  # The result is float32.
        start = 0
        for _, rows in itertools.groupby(samples, _filter_settings):
            alike = list(rows)
            _apply_top_k_top_p(logits[start : start + len(alike)], alike, output)
            start += len(alike)
        uniforms = [s.rng.random() if s.request.params.temperature else -1 for s in samples]
        points = to_device(np.array(uniforms, np.float64), logits.device)
        self.tokens, logprobs = sample_inverse_cdf(logits, logits.new_ones(len(logits)), points)
        if output.top_logprobs:  # So that the two agree to the last bit.
            logprobs = logits.log_softmax(1).gather(1, self.tokens[:, None])[:, 0]
        if broadcast:
            dist.broadcast(self.tokens, 0)
        self._copy = HostCopy({"tokens": self.tokens, "logprobs": logprobs})

    def read(self) -> StepOutput:
        output, found = self._output, self._copy.wait()
        output.tokens = found["tokens"][:, None].tolist()
        output.logprobs = found["logprobs"][:, None].tolist()
        for sample, (token,) in zip(output.samples, output.tokens, strict=True):
            if reason := sample.request.finish_reason(token, len(sample.tokens) + 1):
                output.finish_reasons[sample] = reason
        return output


def sample_inverse_cdf(
    logits: Tensor, temperatures: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the token at each row's uniform, with its logprob. A negative uniform is greedy.

    It finds a block of ids and then the id in it, so the logits are read only once.
    """
    vocab_size = logits.shape[1]
    if padding := -vocab_size % _BLOCK:
        logits = F.pad(logits, (0, padding), value=-torch.inf)
    blocks = logits.unflatten(1, (-1, _BLOCK))
    statistics = _block_statistics(blocks, temperatures)
    return _draw(blocks, *statistics, temperatures, uniforms[:, None], vocab_size)


@fused_on_gpu
def _draw(
    blocks: Tensor,
    maxima: Tensor,
    log_sums: Tensor,
    temperatures: Tensor,
    points: Tensor,
    vocab_size: int,
) -> tuple[Tensor, Tensor]:
    rows, log_total = torch.arange(len(blocks), device=blocks.device), log_sums.logsumexp(1, True)
    block, within = _locate((log_sums - log_total).exp(), points)
    block = torch.where(points < 0, maxima.argmax(1, keepdim=True), block)
    logprobs = blocks[rows, block[:, 0]] / temperatures[:, None] - log_total
    index, _ = _locate(logprobs.softmax(1), within)
    index = torch.where(points < 0, logprobs.argmax(1, keepdim=True), index)
    tokens = (block * _BLOCK + index).clamp(max=vocab_size - 1)
    return tokens[:, 0], logprobs.gather(1, index)[:, 0]


@fused_on_gpu
def _block_statistics(blocks: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the maximum and the log-sum-exp of each block of logits, over its temperature."""
    scaled = blocks / temperatures[:, None, None]
    maxima = scaled.amax(2).clamp(min=-1e30)  # Top-k leaves whole blocks at -inf.
    return maxima, maxima + (scaled - maxima[:, :, None]).exp().sum(2).log()


def _locate(probs: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the bin of each row in which a point from 0 to 1 falls, and how far into it."""
    ends = probs.cumsum(1, dtype=torch.float64)
    points = points.clamp(0, 1 - 1e-12) * ends[:, -1:]
    # A row of NaNs has no such bin. Its logprob will tell.
    index = (ends <= points).sum(1, keepdim=True).clamp(max=ends.shape[1] - 1)
    return index, 1 - (ends.gather(1, index) - points) / probs.gather(1, index)


def _filter_settings(sample: Sample) -> tuple[int, float, bool, int]:
    params = sample.request.params
    top_k, top_p = (params.top_k, params.top_p) if params.temperature else (0, 1.0)
    return top_k, top_p, sample.request.returns_top_k_ids, params.top_logprobs


def _apply_top_k_top_p(logits: Tensor, samples: list[Sample], output: StepOutput) -> None:
    """Masks rows with equal settings in place, and reports their top-k ids and top logprobs."""
    top_k, top_p, returns_top_k_ids, top_logprobs = _filter_settings(samples[0])
    vocab_size = logits.shape[1]
    if top_k or top_p < 1:
        top, ids = logits.topk(min(top_k or vocab_size, vocab_size))
        if top_p < 1:
            probs = top.softmax(1)
            top.masked_fill_(probs.cumsum(1) - probs >= top_p, -torch.inf)
        logits.fill_(-torch.inf).scatter_(1, ids, top)
        if returns_top_k_ids:
            counts, table = top.isfinite().sum(1).tolist(), ids.int().cpu().numpy()
            for sample, row, count in zip(samples, table, counts, strict=True):
                output.top_k_ids[sample] = [row[:count]]
    if top_logprobs:
        top, ids = logits.log_softmax(1).topk(min(top_logprobs, vocab_size))
        for sample, *row in zip(samples, ids.tolist(), top.tolist(), strict=True):
            output.top_logprobs[sample] = [list(zip(*row, strict=True))]
