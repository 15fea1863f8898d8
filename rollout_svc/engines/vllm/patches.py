"""Every patch to vLLM. Each names the releases that it is for, and what would let it go."""

import importlib
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.linear import ReplicatedLinear


class _Float32Router(ReplicatedLinear):
    def __init__(self, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options | {"quant_config": None})

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return F.linear(hidden.float(), self.weight.float()), None


def route_in_float32(module: str) -> None:
    """Keeps a model's router in float32. It must precede the build, which captures CUDA graphs.

    For 0.26 and 0.35, until vLLM can be told neither to round nor to quantise a router.
    """
    model: Any = importlib.import_module(f"vllm.model_executor.models.{module}")
    model.ReplicatedLinear = _Float32Router


def skip_kv_manager_within_blocks(manager: Any) -> None:
    """Calls the KV cache manager only at block boundaries, saving a quarter of the host's time.

    For 0.26 alone, so it goes with that release. The manager of 0.35 is laid out differently.
    """
    from vllm.v1.kv_cache_interface import FullAttentionSpec  # 0.35 does not have it there.

    groups = manager.kv_cache_config.kv_cache_groups
    if len(groups) != 1 or type(groups[0].kv_cache_spec) is not FullAttentionSpec:
        return
    block_size, no_blocks = groups[0].kv_cache_spec.block_size, manager.empty_kv_cache_blocks
    allocate, cache = manager.allocate_slots, manager.cache_blocks

    def allocate_slots(request: Any, count: int, **options: Any) -> Any:
        if count == 1 and request.num_computed_tokens % block_size:
            return no_blocks
        return allocate(request, count, **options)

    def cache_blocks(request: Any, computed: int) -> None:
        if not computed % block_size:
            cache(request, computed)

    manager.allocate_slots, manager.cache_blocks = allocate_slots, cache_blocks


def allow_sleep_on_shared_gpu(worker: Any) -> None:
    """Ignores the last assertion of `sleep`, that no other process took memory meanwhile.

    For 0.26 and 0.35, until vLLM counts only its own process's memory there.
    """
    sleep = worker.sleep

    def forgiving(level: int) -> None:
        try:
            sleep(level)
        except AssertionError as error:
            if "increased after sleeping" not in str(error):
                raise

    worker.sleep = forgiving


def set_stop_ids(params: Any, stop_ids: frozenset[int]) -> None:
    """Puts a set where vLLM declares a list, which it only ever searches, once for each token.

    For 0.26 and 0.35, until vLLM's stop check uses a set of its own.
    """
    params.stop_token_ids = stop_ids
