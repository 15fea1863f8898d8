"""The linear recurrence of Mamba-2 and Gated DeltaNet, over sequences of any lengths.

Each head keeps a matrix S. For each token, S is multiplied by `exp(log_decay)`, gains the outer
product of k and v, and gives the output qS. Under the delta rule, v is first replaced by
`beta * (v - kS)`.
"""

import functools
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paceline.errors import first_line
from paceline.torch_utils.devices import to_device

log = logging.getLogger(__name__)

_CHUNK = 64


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
    q, trains = inputs.q, inputs.v.requires_grad
    case = FlaCase(inputs.state_shape, inputs.beta is not None, trains, q.dtype, q.device)
    if q.is_cuda and q.dtype != torch.float32 and _fla_works(case):
        return in_fla(inputs, lengths, states)
    if q.is_cuda and trains:  # Its float32 chunks take many times the memory of their inputs.
        return checkpoint(in_torch, inputs, lengths, states, use_reentrant=False)
    return in_torch(inputs, lengths, states)


def in_torch(
    inputs: ScanInputs, lengths: Sequence[int], states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Computes all chunks at once, and then passes the states from each chunk to the next."""
    device, size = inputs.q.device, min(_CHUNK, max(lengths))
    table, order, counts = _chunks(lengths, size)
    # Index -1 reads a token of zeros, which leaves a state as it is.
    padded = (F.pad(t.float(), (0, 0) * (t.ndim - 1) + (0, 1)) for t in inputs.tensors)
    index = to_device(table, device)
    q, k, v, log_decay, *beta = (t[index].transpose(1, 2) for t in padded)
    logs = log_decay.cumsum(-1)[..., None]  # All are [chunks, heads, tokens, ...].
    is_future = torch.ones(size, size, dtype=torch.bool, device=device).triu(1)
    decays = (logs - logs.mT).masked_fill(is_future, -torch.inf).exp()
    erasers: list[Tensor] = []
    if beta:  # Each token's update depends on the earlier ones, which makes a triangular system.
        steps = beta[0][..., None]
        system, known = steps * (k @ k.mT) * decays, steps * torch.cat([v, k * logs.exp()], -1)
        solved = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
        v, *erasers = solved.split([v.shape[-1], k.shape[-1]], -1)
    totals = logs[:, :, -1:]
    parts = [(k * (totals - logs).exp()).mT, v, totals.exp(), *erasers]

    state = q.new_zeros(len(lengths), *inputs.state_shape) if states is None else states
    state, before, updates, finished = state[to_device(order, device)], [], [], []
    for keys, update, decay, *eraser in zip(*(part.split(counts) for part in parts), strict=True):
        finished.append(state[len(keys) :])
        before.append(state := state[: len(keys)])
        updates.append(update - eraser[0] @ state if eraser else update)
        state = state * decay + keys @ updates[-1]
    out = (q * logs.exp()) @ torch.cat(before) + (q @ k.mT * decays) @ torch.cat(updates)
    in_order = to_device(table.ravel().argsort()[-sum(lengths) :], device)
    last_states = torch.cat([state, *reversed(finished)])[to_device(order.argsort(), device)]
    return out.transpose(1, 2).flatten(0, 1)[in_order].to(inputs.v.dtype), last_states


def _chunks(lengths: Sequence[int], size: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Cuts sequences into chunks, and orders those by their start, and then longest sequence first.

    Returns each chunk's tokens padded with -1, the sequences' order, and the chunks at each start.
    """
    order, ends = np.argsort(np.negative(lengths), kind="stable"), np.cumsum(lengths)
    ends, starts = ends[order], (ends - lengths)[order]
    firsts = np.arange(0, max(lengths), size)[:, None] + starts
    steps, sequences = np.nonzero(firsts < ends)
    table = firsts[steps, sequences, None] + np.arange(size)
    return np.where(table < ends[sequences, None], table, -1), order, np.bincount(steps).tolist()


def in_fla(
    inputs: ScanInputs, lengths: Sequence[int], states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Computes what `in_torch` does with the Triton kernels of flash-linear-attention."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    kernel = chunk_simple_gla if inputs.beta is None else chunk_gated_delta_rule
    offsets = torch.tensor(np.cumsum([0, *lengths]))
    out, states = kernel(
        *(tensor[None].contiguous() for tensor in inputs.tensors),
        scale=1.0,
        initial_state=states,
        output_final_state=True,
        cu_seqlens=offsets.to(inputs.q.device, non_blocking=True),
        cu_seqlens_cpu=offsets,
    )
    return out[0], states


class FlaCase(NamedTuple):
    """All that decides which of fla's kernels run."""

    state_shape: tuple[int, int, int]
    has_beta: bool
    trains: bool
    dtype: torch.dtype
    device: torch.device


@functools.cache
def _fla_works(case: FlaCase) -> bool:
    """Compares fla with torch once, as some pairs of GPU and Triton release miscompile it."""
    try:
        # Another thread, so that no caller's autograd mode or recomputation applies.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(fla_error, case).result()
        problem = None if error < 0.05 else f"its results are off by {error:.0%}"
    except ImportError:
        problem = "it is not installed: install Paceline with the `hybrids` extra"
    except Exception as failure:
        problem = first_line(failure)
    if problem:
        log.warning("Recurrent layers run in plain torch, and not in fla-core, as %s", problem)
    return not problem


def fla_error(case: FlaCase) -> float:
    """Returns the largest relative error in fla's outputs and states, and in any gradients."""
    (heads, key_size, value_size), lengths = case.state_shape, [150, 3, 70]
    torch.cuda.set_device(case.device)
    rng = torch.Generator(case.device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=rng, device=case.device)
    random = functools.partial(normal, sum(lengths), heads)
    q, k, v = (F.normalize(random(n), dim=-1) for n in (key_size, key_size, value_size))
    log_decay, beta = -random().abs() / 8, random().sigmoid() if case.has_beta else None
    inputs = ScanInputs(q.to(case.dtype), k.to(case.dtype), v.to(case.dtype), log_decay, beta)
    initial, results = normal(len(lengths), *case.state_shape) / key_size, []
    leaves = [tensor.requires_grad_(case.trains) for tensor in (*inputs.tensors, initial)]
    for kernel in in_torch, in_fla:
        out, last = kernel(inputs, lengths, initial)
        loss = out.float().square().sum() + last.square().mean(2).sum()
        results.append([out, last, *(torch.autograd.grad(loss, leaves) if case.trains else ())])
    errors = [(a - b).float().norm() / a.float().norm() for a, b in zip(*results, strict=True)]
    return float(torch.stack(errors).max())
