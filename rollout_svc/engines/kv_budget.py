"""Sizes a paged KV cache."""

import logging

from paceline.models.memory import GIB, SHARED_CACHE_DIVISOR, SPARE_KV_TOKENS, replica_bytes
from paceline.models.packed.cache import CacheLayout
from paceline.torch_utils.devices import total_memory
from refit.receiver import has_room_to_stage
from rollout_svc.engines.base import EngineConfig

log = logging.getLogger(__name__)


def running_within_budget(config: EngineConfig, default: int, layout: CacheLayout) -> int:
    """Returns how many sequences may run. By default their states take half the cache at most."""
    if config.settings.max_running or not layout.state_bytes:
        return config.settings.max_running or default
    state_bytes = layout.state_bytes // config.settings.ranks
    budget = _budget(config, default, layout.token_bytes, state_bytes)
    return max(1, min(default, budget // 2 // state_bytes))


def kv_cache_bytes(
    config: EngineConfig, max_running: int, token_bytes: int = 0, state_bytes: int = 0
) -> int:
    """Returns the size of the cache on each GPU. `token_bytes` defaults to the config's, and
    `state_bytes` is what a sequence takes at any length."""
    size = _budget(config, max_running, token_bytes, state_bytes)
    where = ", on a GPU that it shares" if config.shares_gpu else ""
    log.info("The KV cache takes %.2f GiB%s", size / GIB, where)
    return size


def _budget(config: EngineConfig, max_running: int, token_bytes: int, state_bytes: int) -> int:
    settings, spec, total = config.settings, config.spec, total_memory(config.device)
    token_bytes = token_bytes or spec.dims.kv_values(settings.parallel) * spec.dtype.itemsize
    longest = token_bytes * (spec.max_length + SPARE_KV_TOKENS) + 2 * state_bytes
    if config.shares_gpu or config.device.type == "cpu":
        room = total // SHARED_CACHE_DIVISOR
    else:
        # A trainer that has offloaded still holds its CUDA context and NCCL's buffers.
        room = int((0.8 if settings.time_shared else 0.9) * total)
        room -= replica_bytes(settings, spec.dims, spec.dtype.itemsize)
        stage = spec.dims.parameters * spec.dtype.itemsize // settings.ranks
        room -= stage if not settings.time_shared and has_room_to_stage(stage, config.device) else 0
    return int((settings.kv_cache_gib or 0) * GIB) or max(longest, min(room, max_running * longest))
