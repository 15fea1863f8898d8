"""Sizes the dynamic engine's batches, cache and CUDA graphs."""

import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.inference.config import (
    InferenceConfig,
    KVCacheManagementMode,
    MambaInferenceStateConfig,
)

from paceline.errors import PacelineError, first_line
from paceline.kernels.paged_attention import PAGE_SIZE
from paceline.models.memory import GIB
from paceline.models.packed.cache import CacheLayout
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.kv_budget import kv_cache_bytes
from rollout_svc.engines.megatron import patches

GRAPH_OPTIONS = {
    "cuda_graph_impl": "local",
    "inference_cuda_graph_scope": "block",
    "inference_rng_tracker": True,
}
_MAX_RUNNING = 256
_MAX_GRAPH_TOKENS = 2048
_GROUPED_MM_CAPABILITIES = 9, 10
"""On other GPUs, and in other dtypes than bfloat16, `grouped_mm` reads its sizes on the host."""


def graph_options(config: EngineConfig) -> dict[str, Any]:
    """Returns the model's options for CUDA graphs, or none if no graph could hold a step."""
    if config.device.type != "cuda":
        return {}
    capability, is_bf16 = torch.cuda.get_device_capability()[0], config.spec.dtype == torch.bfloat16
    if config.spec.dims.experts and not (is_bf16 and capability in _GROUPED_MM_CAPABILITIES):
        return {}
    return GRAPH_OPTIONS


def dynamic_settings(config: EngineConfig, layout: CacheLayout | None) -> tuple[Any, int]:
    """Returns Megatron's `InferenceConfig`, and how many sequences can run at once.

    `layout` is what this rank's layers cache, unless they are Megatron's own.
    """
    settings, dims, length = config.settings, config.spec.dims, config.spec.max_length
    is_hybrid, running = dims.kv_layers < dims.layers, settings.max_running or _MAX_RUNNING
    budget = kv_cache_bytes(config, running, state_bytes=layout.state_bytes if layout else 0)
    if layout and is_hybrid:
        running = _running_with_states(config, running, budget, layout.state_bytes)
        budget -= running * layout.state_bytes

    def padded(count: int, unit: int) -> int:  # Megatron pads each batch, and must have the room.
        unit *= settings.tensor_parallel
        return math.ceil(count / unit) * unit

    # Recomputing lets a suspended engine free its cache, and costs it its CUDA graphs.
    mode = KVCacheManagementMode["RECOMPUTE" if settings.time_shared else "PERSIST"]
    graphs = 4 if settings.time_shared else -1  # -1 is as many as `max_requests` calls for.
    arguments = {
        "max_sequence_length": length,
        "max_requests": padded(running, 4),
        "max_tokens": padded(settings.max_batch_tokens or max(8192, length, running), 64),
        "buffer_size_gb": budget / GIB,
        "block_size_tokens": PAGE_SIZE if layout else patches.provide_paged_attention(),
        "enable_prefix_caching": True,
        "kv_cache_management_mode": mode,
        "num_cuda_graphs": graphs if graph_options(config) else None,
        # Graphs of steps with a prefill have run on a GPU in this layout alone.
        "use_cuda_graphs_for_non_decode_steps": settings.ranks == 1 and not settings.time_shared,
        "cuda_graph_max_tokens": _MAX_GRAPH_TOKENS,
        "gc_mode": "default",
    }
    needed = _hybrid_arguments(layout) if layout and is_hybrid else {}
    if is_hybrid or config.spec.vision:  # The host takes part in their prefills.
        needed["use_cuda_graphs_for_non_decode_steps"] = False
    for key, value in needed.items():
        if settings.engine_args.get(key, value) != value:
            raise PacelineError(f"rollout.engine_args.{key} must be {value} for this model")
    try:
        return InferenceConfig(**arguments | settings.engine_args | needed), running
    except (TypeError, ValueError, AssertionError) as error:
        raise PacelineError(f"Megatron refuses its settings: {first_line(error)}") from None


def _running_with_states(config: EngineConfig, running: int, budget: int, state_bytes: int) -> int:
    """Returns how many sequences run. By default, their states take at most half of the cache."""
    fitting = torch.tensor(budget // max(state_bytes, 1), device=config.device)
    dist.all_reduce(fitting, dist.ReduceOp.MIN)  # Pipeline stages must admit the same sequences.
    running = running if config.settings.max_running else min(running, max(1, int(fitting) // 2))
    if running >= fitting:
        raise PacelineError(
            f"the cache cannot hold the recurrent states of {running} sequences: lower "
            "rollout.max_running or raise rollout.kv_cache_gib"
        )
    return running


def _hybrid_arguments(layout: CacheLayout) -> dict[str, Any]:
    """Has Megatron give each sequence a slot, and read each prompt from its start.

    The states that it would keep are one number each: the real ones have a spare slot for padding.
    """
    layers = ["*"] * max(len(layout.owners), 1) + ["M"]
    return {
        "mamba_inference_state_config": MambaInferenceStateConfig(
            layers, (1,), (1,), torch.float32, torch.float32
        ),
        "enable_prefix_caching": False,
    }
