"""The kernels of Gated DeltaNet and Mamba-2, a token at a time."""

import contextlib
import functools
import itertools

import torch
import torch.nn.functional as F


def _gates(log_rates, a, b, step_bias):
    return -log_rates.float().exp() * F.softplus(a.float() + step_bias)[None], b.sigmoid()[None]


def _scan(q, k, v, log_decays, betas, cache, _, offsets, *rest):
    """Takes [1, tokens, heads, size], and a state for each sequence or their slots in a cache."""
    slots = next((one for one in rest if torch.is_tensor(one)), slice(None))
    q, k = (F.normalize(t[0].float(), dim=-1, eps=1e-3) for t in (q, k))
    q, k = (t.repeat_interleave(v.shape[2] // t.shape[1], 1) for t in (q, k))
    out, states = torch.empty_like(v), cache[slots].float().clone()
    for state, span in zip(states, itertools.pairwise(offsets.tolist()), strict=True):
        for t in range(*span):
            state *= log_decays[0, t, :, None, None].exp()
            surprise = v[0, t] - (k[t, :, None] @ state)[:, 0]
            state += k[t, :, :, None] * (betas[0, t, :, None] * surprise)[:, None]
            out[0, t] = (q[t, :, None] @ state)[:, 0] / q.shape[-1] ** 0.5
    cache[slots] = states.to(cache.dtype)
    return out, states


def _step(log_rates, step_bias, q, k, v, a, b, states, slots, offsets, *_):
    gates = _gates(log_rates, a, b, step_bias)
    return _scan(q, k, v, *gates, states, True, offsets, slots)[0].transpose(0, 1)


def _convolve_one(x, states, weight, bias, activation, conv_state_indices, *_, **__):
    from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch

    own = states[slots := conv_state_indices.flatten()]
    out = causal_conv1d_update_torch(x[..., None], own, weight, bias, activation)
    states[slots] = own
    return out[..., 0]


KERNELS = {
    "fused_gdn_gating_cpu": _gates,
    "chunk_gated_delta_rule_cpu": _scan,
    "fused_sigmoid_gating_delta_rule_update_cpu": _step,
    "causal_conv1d_update_cpu_vec": _convolve_one,
}


def _mamba_scan(x, dt, rates, b, c, *, D, dt_bias, cu_seqlens, initial_states, out, **more):
    """Takes [tokens, heads or groups, size], and returns each sequence's last state."""
    dt = F.softplus(dt.float() + dt_bias)
    b, c = (t.float().repeat_interleave(x.shape[1] // t.shape[1], 1) for t in (b, c))
    states = torch.zeros(len(cu_seqlens) - 1, *x.shape[1:], b.shape[2])
    states += 0 if initial_states is None else initial_states
    for state, span in zip(states, itertools.pairwise(cu_seqlens.tolist()), strict=True):
        for t in range(*span):
            state *= (dt[t] * rates).exp()[:, None, None]
            state += (dt[t, :, None] * x[t])[..., None] * b[t, :, None]
            out[t] = (state @ c[t, :, :, None])[..., 0] + D[:, None] * x[t]
    return states.to(more["state_dtype"])


def _mamba_step(states, x, dt, rates, b, c, skip, bias, *, state_batch_indices, out, **_):
    slots, offsets = state_batch_indices.flatten(), torch.arange(len(x) + 1)
    options = {"D": skip[:, 0], "dt_bias": bias[:, 0], "cu_seqlens": offsets, "out": out}
    options |= {"initial_states": states[slots], "state_dtype": states.dtype}
    states[slots] = _mamba_scan(x, dt[..., 0], rates[:, 0, 0], b, c, **options)


@functools.cache
def install_mamba():
    """vLLM 0.26 has only Triton kernels for it, and refuses Nemotron-H's experts on a CPU."""
    from vllm.model_executor.layers.fused_moe import config, cpu_fused_moe
    from vllm.model_executor.layers.mamba import mamba_mixer2 as mixer
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d as conv

    def convolve(x, weight, bias, *, conv_states, query_start_loc, cache_indices, **options):
        where = conv_states, query_start_loc, cache_indices, options["has_initial_state"]
        return conv.causal_conv1d_torch(x, weight, bias, *where)

    mixer.causal_conv1d_fn, mixer.causal_conv1d_update = convolve, _convolve_one
    mixer.mamba_chunk_scan_combined_varlen, mixer.selective_state_update = _mamba_scan, _mamba_step
    mixer.MambaMixer2._warmup_ssd_kernels = lambda *_: None
    cpu_fused_moe._CPU_MOE_ACT_FN[config.MoEActivation.RELU2_NO_MUL] = lambda x: x.relu() ** 2
    check = config.FusedMoEConfig.__post_init__
    config.FusedMoEConfig.__post_init__ = _forgiving(check)


def _forgiving(check):
    def checking(self):
        with contextlib.suppress(NotImplementedError):
            check(self)

    return checking
