"""Every patch to vLLM. Each names the releases that it is for, and what would let it go."""

import functools
import re
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader.reload import meta


@functools.cache
def route_in_float32() -> None:
    """Keeps routers unquantised, and their scores in float32. It must precede the build.

    For 0.26 and 0.35, until vLLM can be told neither to round nor to quantise a router.
    """
    build = ReplicatedLinear.__init__

    def __init__(layer: Any, *args: Any, **options: Any) -> None:
        is_router = re.search(r"\.(gate|router|router\.proj)$", options.get("prefix", ""))
        build(layer, *args, **options | ({"quant_config": None} if is_router else {}))
        if is_router:
            layer.forward = functools.partial(_score, layer)

    ReplicatedLinear.__init__ = __init__  # type: ignore[method-assign]


def _score(router: Any, hidden: Tensor) -> Any:
    bias = None if router.bias is None else router.bias.float()
    scores = F.linear(hidden.float(), router.weight.float(), bias)
    return (scores, None) if router.return_bias else scores


def leave_transformers_classes_alone() -> None:
    """Keeps vLLM from decorating a class of Transformers', which then works only inside vLLM.

    For 0.26 and 0.35, until it decorates a subclass. Nothing is compiled here in any case.
    """
    from vllm.model_executor.models.transformers.base import Base

    Base._decorate_cls_for_torch_compile = lambda *_, **__: None  # type: ignore[method-assign]


def forget_rotary_embeddings() -> None:
    """Keeps a new engine from getting an earlier one's sines, which that has rounded to its dtype.

    For 0.26 and 0.35, until vLLM no longer shares those modules within a process.
    """
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

    _ROPE_DICT.clear()


def mend_reload(model: Any) -> None:
    """Lets a reload take any loader, and leave zeros in the parts of a tensor that nothing fills.

    For 0.26 and 0.35, until it no longer reads loaders' names, nor quantises leftover memory.
    """
    for parameter in model.parameters():
        if isinstance(loader := getattr(parameter, "weight_loader", None), functools.partial):
            vars(loader)["__name__"] = "partial"
    meta.materialize_meta_tensor = _zeroed


def _zeroed(like: Tensor, materialize: Any = meta.materialize_meta_tensor) -> Tensor:
    tensor = materialize(like)
    tensor.data.zero_()
    return tensor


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
