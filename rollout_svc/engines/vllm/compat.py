"""Holds all that differs between vLLM 0.26 and 0.35, the releases that are tested."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload

from paceline.models.spec import ModelSpec

_IS_NEW = hasattr(reload, "start_reload")

QUANTIZATION = {"none": None, "fp8": "fp8_per_tensor" if _IS_NEW else "fp8", "mxfp8": "mxfp8"}
FOR_IMAGES = {"mm_device_do_normalize": False} if _IS_NEW else {}  # They arrive normalised.
CAN_PATCH_KV_MANAGER = not _IS_NEW


def config_overrides(spec: ModelSpec) -> dict[str, Any]:
    """Returns what 0.26 looks for in a config, under names that Transformers does not give it."""
    text, sizes = spec.config.get_text_config(), dict[str, Any]()
    if not _IS_NEW and getattr(text, "is_heterogeneous", False):
        layer = text.per_layer_config[text.layer_types.index("full_attention")]
        sizes = {
            "allow_global_per_layer_attribute_access": True,
            "global_head_dim": layer.head_dim,
            "num_global_key_value_heads": layer.num_key_value_heads,
            "num_experts_per_tok": spec.dims.num_experts_per_tok,
        }
    return {"text_config": sizes} if sizes and text is not spec.config else sizes


@contextlib.contextmanager
def reloading(model: Any, config: Any) -> Iterator[None]:
    """Has vLLM process each layer again once it has its weights, into the same memory."""
    device = next(model.parameters()).device
    with set_current_vllm_config(config), device:
        (reload.start_reload if _IS_NEW else reload.initialize_layerwise_reload)(model)
        try:
            yield
        finally:  # After an aborted update too, or its tensors would count towards the next.
            if _IS_NEW:
                reload.finish_reload(model, config.model_config, device)
            else:
                reload.finalize_layerwise_reload(model, config.model_config)
