"""Estimates the GPU memory that a run needs. Imports no torch."""

from dataclasses import dataclass

from paceline.config import Config
from paceline.config.rollout import RolloutConfig
from paceline.config.trainer import TrainerConfig
from paceline.models.dims import ModelDims

GIB = 1 << 30
SPARE_KV_TOKENS = 512
"""Pages are whole, and engines keep one for themselves."""

GPU_LOGITS = 5 << 28
"""That a learner holds at once. A default pack of Qwen's vocabulary fits, and is computed once."""

_OVERHEAD = 3 * GIB  # CUDA, NCCL, and the refit's buckets.


@dataclass(frozen=True)
class Memory:
    """An estimate of the bytes on the fullest GPU."""

    trainer: int
    replica: int
    """With the smallest KV cache that works."""


def estimate(config: Config, shape: ModelDims, length: int) -> Memory:
    size = 4 if config.model.dtype == "float32" else 2
    trainer, rollout = config.trainer, config.rollout
    held = _held(shape, trainer) if trainer.splits_model else shape.parameters
    if config.lora.rank:
        state = size * held
    elif trainer.backend == "transformers" and trainer.ranks > 1:
        state = (20 if config.algorithm.kl else 16) * held // trainer.ranks
    else:  # Weights and fp32 gradients; then master weights and two moments, spread over all ranks.
        state = (size + 4 + size * bool(config.algorithm.kl)) * held
        state += 12 * shape.parameters // trainer.ranks
    widths = 6 * shape.hidden + 3 * shape.ffn * (shape.num_experts_per_tok or 1)
    widths += 2 * (shape.heads + 2 * shape.kv_heads) * shape.head_size
    # A first stage has as many micro-batches under way as there are stages, so they cancel out.
    kept = shape.layers * shape.hidden + widths if trainer.recompute else shape.layers * widths
    tokens = max(trainer.micro_batch_tokens, length) // trainer.tensor_parallel
    activations = size * (kept * tokens + 2 * min(tokens * shape.vocabulary, GPU_LOGITS))
    cache = size * shape.kv_values(rollout.tensor_parallel, rollout.pipeline_parallel)
    cache = int((rollout.kv_cache_gib or 0) * GIB) or cache * (length + SPARE_KV_TOKENS)
    return Memory(state + activations + _OVERHEAD, replica_bytes(rollout, shape, size) + cache)


def replica_bytes(rollout: RolloutConfig, shape: ModelDims, value_size: int) -> int:
    """On one GPU, without the KV cache and the stage."""
    if rollout.needs_megatron:
        return value_size * _held(shape, rollout) + _OVERHEAD
    return value_size * shape.parameters // rollout.ranks + _OVERHEAD


def _held(shape: ModelDims, split: TrainerConfig | RolloutConfig) -> int:
    """The parameters on one of Megatron's ranks."""
    dense = shape.dense_parameters // split.tensor_parallel
    return (dense + shape.expert_parameters // split.expert_parallel) // split.pipeline_parallel
