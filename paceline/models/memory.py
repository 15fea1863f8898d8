"""Estimates the GPU memory that a run needs. Imports no torch."""

from dataclasses import dataclass

from paceline.config import Config
from paceline.config.parallel import ParallelConfig
from paceline.config.rollout import RolloutConfig
from paceline.models.dims import ModelDims

GIB = 1 << 30
SPARE_KV_TOKENS = 512
"""Extra room in a KV cache, as its blocks are whole and engines keep one for themselves."""

GPU_LOGITS = 5 << 28
"""The most logits that a learner holds at once. A default micro-batch of Qwen's needs one chunk."""

_OVERHEAD = 3 * GIB  # CUDA, NCCL, and the refit's buckets.


@dataclass(frozen=True)
class Memory:
    """An estimate of the bytes on the fullest GPU."""

    trainer: int
    replica: int
    """A replica's bytes, with the smallest KV cache that works."""


def estimate(config: Config, dims: ModelDims, length: int) -> Memory:
    size = 4 if config.model.dtype == "float32" else 2
    trainer, rollout = config.trainer, config.rollout
    held = _parameters_on_a_rank(dims, trainer.parallel)
    if config.lora.rank:
        state = size * held
    elif trainer.backend == "transformers" and trainer.ranks > 1:
        state = (20 if config.algorithm.kl else 16) * held // trainer.ranks
    else:  # Weights and fp32 gradients; then master weights and two moments, spread over all ranks.
        state = (size * (2 if config.algorithm.kl else 1) + 4) * held
        state += 12 * dims.parameters // trainer.ranks
    widths = 6 * dims.hidden + 3 * dims.ffn * (dims.num_experts_per_tok or 1)
    widths += 2 * (dims.heads + 2 * dims.kv_heads) * dims.head_size
    # A first stage has as many micro-batches under way as there are stages, so they cancel out.
    kept = dims.layers * dims.hidden + widths if trainer.recompute else dims.layers * widths
    tokens = (
        max(trainer.micro_batch_tokens, length)
        // trainer.tensor_parallel
        // trainer.context_parallel
    )
    activations = size * (kept * tokens + 2 * min(tokens * dims.vocabulary, GPU_LOGITS))
    cache = size * dims.kv_values(rollout.parallel)
    cache = int((rollout.kv_cache_gib or 0) * GIB) or cache * (length + SPARE_KV_TOKENS)
    return Memory(state + activations + _OVERHEAD, replica_bytes(rollout, dims, size) + cache)


def replica_bytes(rollout: RolloutConfig, dims: ModelDims, value_size: int) -> int:
    """Returns a replica's bytes on one GPU, without the KV cache and a staged refit."""
    if rollout.needs_megatron:
        return value_size * _parameters_on_a_rank(dims, rollout.parallel) + _OVERHEAD
    return value_size * dims.parameters // rollout.ranks + _OVERHEAD


def _parameters_on_a_rank(dims: ModelDims, parallel: ParallelConfig) -> int:
    dense = dims.dense_parameters // parallel.tensor
    return (dense + dims.expert_parameters // parallel.expert) // parallel.pipeline
