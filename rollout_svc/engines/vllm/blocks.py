"""A short cut through vLLM's KV cache manager.

Decoding a small model is bound by the host, where a quarter of the time goes to asking, for each
token of each request, whether it begins or ends a block of the cache. A remainder tells as much.
"""

from typing import Any


def skip_within_blocks(manager: Any) -> None:
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    groups = manager.kv_cache_config.kv_cache_groups
    if len(groups) != 1 or type(groups[0].kv_cache_spec) is not FullAttentionSpec:
        return
    size, nothing = groups[0].kv_cache_spec.block_size, manager.empty_kv_cache_blocks
    allocate, cache = manager.allocate_slots, manager.cache_blocks

    def allocate_slots(request: Any, count: int, **options: Any) -> Any:
        if count == 1 and request.num_computed_tokens % size:
            return nothing
        return allocate(request, count, **options)

    def cache_blocks(request: Any, computed: int) -> None:
        if not computed % size:
            cache(request, computed)

    manager.allocate_slots, manager.cache_blocks = allocate_slots, cache_blocks
