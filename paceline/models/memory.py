"""Estimates the GPU memory that a run needs. Imports no torch."""

from dataclasses import dataclass

from paceline.config import Config
from paceline.config.parallel import ParallelConfig
from paceline.config.rollout import RolloutConfig
from paceline.config.schema import EXPERTS
from paceline.config.trainer import TrainerConfig
from paceline.models.dims import ModelDims

GIB = 1 << 30
SPARE_KV_TOKENS = 512
"""Extra room in a KV cache, as its blocks are whole and engines keep one for themselves."""

GPU_LOGITS = 5 << 28
"""The most logits that a learner holds at once. A default micro-batch of Qwen's needs one chunk."""

SNAPSHOTS_DIVISOR, STAGE_DIVISOR, SHARED_CACHE_DIVISOR = 8, 4, 10
"""Two snapshots, a stage, and a cache on a shared GPU take at most its memory over these."""

_OVERHEAD = 3 * GIB  # CUDA, NCCL, and the refit's buckets.
_FASTEST_FIRST = (False, 1), ("long", 1), ("long", 2), (True, 1), (True, 2)
"""Each is a `trainer.recompute`, and what `trainer.micro_batch_tokens` is divided by."""
_USABLE = 0.95
"""The estimate was exact for a dense model, and 7% too low for a hybrid."""


@dataclass(frozen=True)
class Memory:
    """An estimate of the bytes on the fullest GPU."""

    trainer: int
    replica: int
    """A replica's bytes, with the smallest KV cache that works."""
    shared: int = 0
    """The frozen weights, which both count, if a replica on the trainer's GPU can share them."""
    snapshot: int = 0
    """A trainer rank's part of a version. It keeps two, on its GPU if they are small."""
    stage: int = 0
    """A replica rank's share of a version, which it stages on its GPU if that is small."""

    def side_by_side(self, replicas: int, gpu_bytes: int) -> int:
        """Returns the bytes of the trainer and some replicas on one GPU."""
        snapshots = 2 * self.snapshot if 2 * self.snapshot <= gpu_bytes // SNAPSHOTS_DIVISOR else 0
        stage = self.stage if self.stage <= gpu_bytes // STAGE_DIVISOR else 0
        replica = self.replica + stage + gpu_bytes // SHARED_CACHE_DIVISOR
        running = self.trainer + snapshots + replicas * (replica - self.shared)
        # Until it first gets the trainer's frozen weights, a replica has its own.
        return max(running, self.shared + _OVERHEAD + replicas * replica)

    def fits(self, replicas: int, gpu_bytes: int, used: int = 0) -> bool:
        return used + self.side_by_side(replicas, gpu_bytes) <= _USABLE * gpu_bytes


def fit_to_gpu(
    config: Config, dims: ModelDims, length: int, gpu_bytes: int, replicas: int = 0, used: int = 0
) -> Config:
    """Returns the fastest config that fits beside some replicas, or else the one of least memory.

    It decides `trainer.recompute` and `trainer.micro_batch_tokens`, unless the user has. Without a
    GPU, `gpu_bytes` is 0. Other programs have `used` of them.
    """
    if not gpu_bytes:
        return config
    given = config.trainer
    for recompute, divisor in _FASTEST_FIRST:
        settings: dict[str, object] = {}
        if given.recompute is None:
            is_barred = recompute == "long" and given.expert_parallel > 1
            settings["recompute"] = False if is_barred else recompute
        if "micro_batch_tokens" not in given.model_fields_set:
            settings["micro_batch_tokens"] = given.micro_batch_tokens // divisor
        fitted = config.model_copy(update={"trainer": given.model_copy(update=settings)})
        if estimate(fitted, dims, length).fits(replicas, gpu_bytes, used):
            break
    return fitted


def estimate(config: Config, dims: ModelDims, length: int) -> Memory:
    size = 4 if config.model.dtype == "float32" else 2
    trainer, rollout = config.trainer, config.rollout
    held = _parameters_on_a_rank(dims, trainer.parallel)
    if config.lora.rank:
        state = size * held // (1 if trainer.needs_megatron else trainer.ranks)
        # Beside each: a gradient, a master weight, two moments and two snapshots.
        state += (3 * size + 16) * adapter_parameters(config, dims) // trainer.ranks
    elif trainer.backend == "transformers" and trainer.ranks > 1:
        state = (20 if config.algorithm.kl else 16) * held // trainer.ranks
    else:  # Weights and fp32 gradients; then master weights and two moments, spread over all ranks.
        state = (size * (2 if config.algorithm.kl else 1) + 4) * held
        state += 12 * dims.parameters // trainer.ranks
    passes = trainer.micro_batch_tokens, length
    activations = size * max(_activations(trainer, dims, tokens) for tokens in passes)
    cache = size * dims.kv_values(rollout.parallel)
    cache = int((rollout.kv_cache_gib or 0) * GIB) or cache * (length + SPARE_KV_TOKENS)
    replica = replica_bytes(rollout, dims, size) + cache
    shared = size * dims.parameters if _can_share_frozen_weights(config) else 0
    version = 0 if config.lora.rank or rollout.time_shared else size * dims.parameters
    parts = version // trainer.ranks, version // rollout.ranks
    return Memory(state + activations + _OVERHEAD, replica, shared, *parts)


def _activations(trainer: TrainerConfig, dims: ModelDims, tokens: int) -> int:
    """Returns how many values a rank holds at most for a micro-batch, with its logits."""
    widths = 6 * dims.hidden + 3 * dims.ffn * (dims.num_experts_per_tok or 1)
    widths += 2 * (dims.heads + 2 * dims.kv_heads) * dims.head_size
    # A first stage has as many micro-batches under way as there are stages, so they cancel out.
    is_recomputed = trainer.recomputes(tokens)
    kept = dims.layers * dims.hidden + widths if is_recomputed else dims.layers * widths
    tokens //= trainer.tensor_parallel * trainer.context_parallel
    return kept * tokens + 2 * min(tokens * dims.vocabulary, GPU_LOGITS)


def replica_bytes(rollout: RolloutConfig, dims: ModelDims, value_size: int) -> int:
    """Returns a replica's bytes on one GPU, without the KV cache and a staged refit."""
    if rollout.needs_megatron:
        return value_size * _parameters_on_a_rank(dims, rollout.parallel) + _OVERHEAD
    return value_size * dims.parameters // rollout.ranks + _OVERHEAD


def adapter_parameters(config: Config, dims: ModelDims) -> int:
    """Counts as if every layer had attention and an MLP, with an adapter on each matrix."""
    mlps = max(dims.experts, 1) if EXPERTS in config.lora.targets else 1
    widths = 6 * dims.hidden + 3 * mlps * (dims.hidden + dims.ffn)
    return (config.lora.rank or 0) * dims.layers * widths


def _can_share_frozen_weights(config: Config) -> bool:
    trainer, rollout = config.trainer, config.rollout
    is_whole = trainer.ranks == rollout.ranks == 1 and not trainer.needs_megatron
    is_mapped = config.refit.transport in ("auto", "ipc") and not rollout.time_shared
    is_embedded = rollout.engine in ("auto", "transformers")
    return bool(config.lora.rank) and is_whole and is_mapped and is_embedded


def _parameters_on_a_rank(dims: ModelDims, parallel: ParallelConfig) -> int:
    dense = dims.dense_parameters // parallel.tensor
    return (dense + dims.expert_parameters // parallel.expert) // parallel.pipeline
