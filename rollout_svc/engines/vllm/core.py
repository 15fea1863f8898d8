"""Starts vLLM's engine core in this process."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from paceline.distributed.rendezvous import own_host
from paceline.errors import PacelineError
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.kv_budget import kv_cache_bytes

_PAGES_A_STATE = 4  # vLLM may keep two of them, and pads attention's pages to their size.


@contextmanager
def restoring_globals() -> Iterator[None]:
    """Undoes what vLLM does to the whole process, which other models here would suffer from.

    It gives Transformers config classes of its own, and after an error keeps its default dtype.
    """
    registered, dtype = dict(CONFIG_MAPPING._extra_content), torch.get_default_dtype()
    try:
        yield
    finally:
        CONFIG_MAPPING._extra_content = registered
        torch.set_default_dtype(dtype)


def start_core(
    config: EngineConfig,
    max_running: int,
    on_failure: ExitStack,
    on_built: Callable[[Any, Any], None],
) -> Any:
    """Returns a core with dummy weights. Unwinding `on_failure` frees all that it took.

    `on_built` gets the model and vLLM's config, before any CUDA graph is captured.
    """
    if config.settings.nodes == 1:  # vLLM opens groups even then, by default on every interface.
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    else:  # Its ranks would dial each other on the default route, which may not connect them.
        os.environ.setdefault("VLLM_HOST_IP", own_host(os.environ["MASTER_ADDR"]))
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout may carry results.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import ModelRegistry
    from vllm.distributed import cleanup_dist_env_and_memory, destroy_model_parallel
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import Executor

    from rollout_svc.engines.vllm import arguments, compat, patches

    names = config.spec.config.architectures or ["no architecture"]
    is_known = names[0] in ModelRegistry.get_supported_archs()
    # Unless asked to, vLLM is not to wrap Transformers' code: the embedded engine does that.
    if not is_known and "model_impl" not in config.settings.engine_args:
        raise PacelineError(f"it does not know {names[0]}")
    if config.spec.dims.experts:
        patches.route_in_float32()
        destroy_model_parallel()  # An earlier, dense model's groups lack the one for experts.
    vllm_config = arguments.vllm_config(config, max_running)
    if vllm_config.model_config.using_transformers_backend():
        patches.leave_transformers_classes_alone()
    patches.forget_rotary_embeddings()
    base: Any = Executor.get_class(vllm_config)

    class SizingExecutor(base):
        def determine_available_memory(self) -> list[int]:
            on_failure.callback(self.shutdown)
            on_failure.callback(_free_weights, model := self.driver_worker.get_model())
            on_built(model, vllm_config)
            size = kv_cache_bytes(config, max_running, _token_bytes(config, model))
            vllm_config.cache_config.kv_cache_memory_bytes = size
            return super().determine_available_memory()

    on_failure.callback(cleanup_dist_env_and_memory)
    core = EngineCore(vllm_config, SizingExecutor, False)  # No statistics.
    patches.mend_reload(core.model_executor.driver_worker.get_model())
    if compat.CAN_PATCH_KV_MANAGER:
        patches.skip_kv_manager_within_blocks(core.scheduler.kv_cache_manager)
    if config.settings.time_shared:
        patches.allow_sleep_on_shared_gpu(core.model_executor.driver_worker)
    return core


def _free_weights(model: Any) -> None:
    """vLLM's records for reloading keep the model itself alive."""
    for tensor in *model.parameters(), *model.buffers():
        tensor.data = tensor.data.new_empty(0)


def _token_bytes(config: EngineConfig, model: Any) -> int:
    """Returns the cache's bytes for a token, with its share of a hybrid's recurrent states."""
    spec, layers = config.spec, [one for one in model.modules() if hasattr(one, "get_state_shape")]
    states = sum(
        math.prod(shape) * dtype.itemsize
        for layer in layers
        for shape, dtype in zip(layer.get_state_shape(), layer.get_state_dtype(), strict=False)
    )
    attention = spec.dims.kv_values(config.settings.parallel) * spec.dtype.itemsize
    return attention + -(-_PAGES_A_STATE * states // spec.max_length)
