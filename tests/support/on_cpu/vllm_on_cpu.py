"""A vLLM platform plugin. The wheel has the CPU back end's Python but not its C++ kernels.

These stand in for the kernels. Scheduler, prefix cache, models, loaders and sampler are vLLM's.
"""

import functools
import itertools

import torch
from vllm_on_cpu_recurrent import KERNELS as DELTA_NET
from vllm_on_cpu_runner import KERNELS


def platform():
    return "vllm_on_cpu_platform.Platform"


def _spans(offsets):
    return enumerate(itertools.pairwise(offsets.tolist()))


def _map_slots(offsets, positions, block_table, slots, block_size):
    for request, (start, end) in _spans(offsets):
        block, within = positions[start:end] // block_size, positions[start:end] % block_size
        slots[start:end] = block_table[request][block] * block_size + within


def _store(keys, values, key_cache, value_cache, slots, *_):
    """A cache is [blocks, KV heads, block size, head size]."""
    slots, size = slots[: len(keys)], key_cache.shape[2]
    real = slots >= 0
    for cache, new in (key_cache, keys), (value_cache, values):
        cache[slots[real] // size, :, slots[real] % size] = new[real]


def _attend(queries, key_cache, value_cache, out, offsets, lengths, scale, *options):
    causal, alibi, window, block_table, softcap, _, sinks = options[:7]
    assert causal and alibi is None, "only causal attention without ALiBi"
    for request, (start, end) in _spans(offsets):
        length = int(lengths[request])
        blocks = block_table[request, : -(-length // key_cache.shape[2])]
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        if window > 0:
            visible = visible.triu(length - (end - start) - window + 1)
        q = queries[start:end].transpose(0, 1).float()
        k, v = (t.float().repeat_interleave(len(q) // len(t), 0) for t in (k, v))
        scores = scale * q @ k.mT
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, end - start, 1)], -1)
        out[start:end] = (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


def _to_fp8(out, values, scale):
    scale.copy_(values.float().abs().max() / torch.finfo(out.dtype).max)
    _to_fp8_by(out, values, scale)


def _to_fp8_by(out, values, scale, *_):
    most = torch.finfo(out.dtype).max
    out[: len(values)] = (values.float() / scale).clamp(-most, most)


def install_kernels():
    ops = torch.ops._C
    ops.dynamic_scaled_fp8_quant, ops.static_scaled_fp8_quant = _to_fp8, _to_fp8_by
    ops.compute_slot_mapping_kernel_impl = _map_slots
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend
    ops.init_cpu_memory_env = ops.get_scheduler_metadata = ops.silu_and_mul = lambda *_: None
    # With either of these, vLLM would want more kernels.
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    ops.gelu_new = ops.gelu_tanh_and_mul = None  # Looked up, and never called.
    for name, kernel in (KERNELS | DELTA_NET).items():
        setattr(ops, name, kernel)


@functools.cache
def route_as_on_a_gpu():
    """The CPU's MoE kernel routes by itself, past the hook through which a GPU's reports.

    It takes sigmoid scores and a bias only for grouped experts, so all are put in one group.
    """
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe
    from vllm.model_executor.layers.fused_moe.layer import MoERunner

    apply, select, chosen = MoERunner._apply_quant_method, cpu_fused_moe.select_experts, []

    def selecting(**options):
        if options["scoring_func"] == "sigmoid" and not options["use_grouped_topk"]:
            options |= {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
        chosen[:] = select(**options)
        return chosen

    def reporting(self, *arguments, **options):
        output = apply(self, *arguments, **options)
        if self.router.capture_fn:
            self.router.capture_fn(chosen[1].int())
        return output

    cpu_fused_moe.select_experts, MoERunner._apply_quant_method = selecting, reporting
