"""Divides the cache's budget between pages of keys and values and recurrent states."""

from typing import Any

from paceline.errors import PacelineError
from paceline.models.memory import GIB
from paceline.models.packed.cache import CacheLayout, ModelCache
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.kv_budget import kv_cache_bytes, running_within_budget

PAGE_SIZE = {"cuda": 64, "cpu": 8}
"""Prompts share only whole pages, and on a CPU no kernel gains from large ones."""
MAX_RUNNING = {"cuda": 512, "cpu": 64}


def empty_cache(config: EngineConfig, model: Any) -> tuple[ModelCache, int]:
    """Returns a packed model's cache, and how many sequences can run at once with it."""
    layout, page_size = CacheLayout(model), PAGE_SIZE[config.device.type]
    running = running_within_budget(config, MAX_RUNNING[config.device.type], layout)
    budget = kv_cache_bytes(config, running, layout.token_bytes, layout.state_bytes)
    if (states := running * layout.state_bytes) > budget:
        raise PacelineError(
            f"the recurrent states of {running} sequences take {states / GIB:.3g} GiB, and the "
            f"cache has {budget / GIB:.3g}: lower rollout.max_running or raise rollout.kv_cache_gib"
        )
    pages_a_sequence = -(-config.spec.max_length // page_size)
    num_pages = running * pages_a_sequence + 1  # A model without attention has empty pages.
    if layout.token_bytes:
        num_pages = max((budget - states) // layout.token_bytes // page_size, pages_a_sequence + 1)
    return ModelCache(layout, num_pages, page_size, running + 1, config.device), running
