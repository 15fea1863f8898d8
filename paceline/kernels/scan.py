"""The linear recurrence of Mamba-2 and Gated DeltaNet, over sequences of any lengths.

Each head keeps a matrix S. For each token, S is multiplied by `exp(log_decay)`, gains the outer
product of k and v, and gives the output qS. Under the delta rule, v is first replaced by
`beta * (v - kS)`.

All chunks of tokens are computed at once, at every depth of a prefix tree, and only their states
pass from one to the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paceline.kernels.chunks import Chunks, ChunkUpdates, chunks_of
from paceline.kernels.reorder import reorder
from paceline.kernels.state_passing import pass_states
from paceline.torch_utils.compiling import fused_on_gpu


class ScanInputs(NamedTuple):
    """q, k and v are [tokens, heads, size], and the others are [tokens, heads] in float32."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor | None = None
    """The delta rule's step size, which Mamba-2 does not have."""

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.k.shape[1], self.k.shape[2], self.v.shape[2]


def scan(
    inputs: ScanInputs, lengths: Sequence[int], states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and the last states as [sequences, heads, key size, value size]."""
    return _scan_segments(inputs, lengths, [-1] * len(lengths), states)


def scan_tree(inputs: ScanInputs, lengths: Sequence[int], forks: Sequence[int]) -> Tensor:
    """Returns the outputs of a prefix tree's segments, each of which goes on from the token in
    `forks`, or starts a sequence if that is -1."""
    return _scan_segments(inputs, lengths, forks, None)[0]


def _scan_segments(
    inputs: ScanInputs, lengths: Sequence[int], forks: Sequence[int], states: Tensor | None
) -> tuple[Tensor, Tensor]:
    chunks = chunks_of(tuple(lengths), tuple(forks), inputs.q.device)
    if states is None:
        states = inputs.log_decay.new_zeros(forks.count(-1), *inputs.state_shape)
    if inputs.v.is_cuda and inputs.v.requires_grad:  # Chunks take many times the inputs' memory.
        return checkpoint(
            _scan, inputs, chunks, states, use_reentrant=False, preserve_rng_state=False
        )
    return _scan(inputs, chunks, states)


def _scan(inputs: ScanInputs, chunks: Chunks, states: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, log_decay, *beta = _in_chunks(chunks.tokens, chunks.places, *inputs.tensors)
    logs, inverse = log_decay.cumsum(-1), None
    if beta:  # Each token's update depends on the earlier ones, which makes a triangular system.
        system, steps = _delta_system(k, logs, beta[0])
        inverse = torch.linalg.solve_triangular(system, steps, upper=False, unitriangular=True)
    updates = ChunkUpdates(*_updates(k, v, logs, inverse))
    before, values, last = pass_states(updates, chunks.levels, states)
    out = _outputs(q, k, logs, before, values, chunks.tokens, chunks.places)
    return out.to(inputs.v.dtype), last


@fused_on_gpu
def _in_chunks(tokens: Tensor, places: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Returns each as [chunks, heads, tokens, ...]. Padding is zero, which changes no state."""
    chunked = []
    for tensor in tensors:
        rows = reorder(tensor, tokens.flatten().clamp(min=0), places).unflatten(0, tokens.shape)
        rows = rows.where((tokens >= 0).view(*tokens.shape, *[1] * (tensor.ndim - 1)), 0)
        chunked.append(rows.transpose(1, 2).contiguous())
    return chunked if tokens.is_cuda else [one.float() for one in chunked]


def _decays(logs: Tensor) -> Tensor:
    """Returns how much of each token of a chunk is left at each later one."""
    index = torch.arange(logs.shape[-1], device=logs.device)
    gaps = logs[..., None] - logs[..., None, :]
    return gaps.masked_fill(index[:, None] < index, -torch.inf).exp()


@fused_on_gpu
def _delta_system(k: Tensor, logs: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    return beta[..., None] * (k @ k.mT) * _decays(logs), beta.diag_embed()


@fused_on_gpu
def _updates(k: Tensor, v: Tensor, logs: Tensor, inverse: Tensor | None) -> tuple[Tensor, ...]:
    """Returns the fields of `ChunkUpdates`."""
    totals = logs[..., -1]
    keys = (k * (totals[..., None] - logs).exp()[..., None]).to(k.dtype)
    if inverse is None:
        return keys, v, totals.exp()
    erasers = (inverse * -logs.exp()[..., None, :]).to(k.dtype) @ k
    return keys, inverse.to(v.dtype) @ v, totals.exp(), erasers


@fused_on_gpu
def _outputs(
    q: Tensor,
    k: Tensor,
    logs: Tensor,
    before: Tensor,
    values: Tensor,
    tokens: Tensor,
    places: Tensor,
) -> Tensor:
    out = q @ before * logs.exp()[..., None] + (q @ k.mT * _decays(logs)).to(q.dtype) @ values
    rows = out.to(q.dtype).transpose(1, 2).where(tokens[..., None, None] >= 0, 0).flatten(0, 1)
    return reorder(rows, places, tokens.flatten().clamp(min=0))
