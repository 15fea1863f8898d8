"""Finds the Transformers class of a model, and builds one without weights."""

import threading
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import no_init_weights

from paceline.models import patches

BUILDING = threading.Lock()
"""While Transformers builds a model, it turns tying off and changes the whole process's dtype."""


class Architecture(Protocol):
    """The part of a `ModelSpec` that decides which model is built."""

    @property
    def folder(self) -> Path: ...

    @property
    def config(self) -> Any: ...

    @property
    def vision(self) -> object: ...


def build_model(
    spec: Architecture, config: Any, device: torch.device, dtype: torch.dtype, attention: str | None
) -> Any:
    """Returns an uninitialised model of the spec's class, from a config that it then owns."""
    with BUILDING:
        with device, no_init_weights():
            model = model_class(spec)._from_config(
                config, dtype=dtype, attn_implementation=attention
            )
        model.tie_weights()
    patches.speed_up_selective_scan(model)
    return model.eval().requires_grad_(False)


def model_class(spec: Architecture) -> Any:
    config = spec.config
    if own := _own_class_name(config):
        return get_class_from_dynamic_module(own, spec.folder)
    if spec.vision or not is_causal_lm(config):
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def model_config(spec: Architecture) -> Any:
    """Returns a copy of the config of the part that is loaded."""
    config = spec.config.get_text_config() if is_text_part(spec) else spec.config
    return type(config).from_dict(config.to_dict())


def is_text_part(spec: Architecture) -> bool:
    """Returns whether only the language model of a larger one is loaded, as with Qwen3.5."""
    return model_class(spec).config_class is spec.config.sub_configs.get("text_config", False)


def is_causal_lm(config: Any) -> bool:
    """Returns whether the model can be loaded for text alone."""
    return bool(_own_class_name(config)) or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def is_image_text(config: Any) -> bool:
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_known and not config.is_encoder_decoder and not has_own_code(config)


def has_own_code(config: Any) -> bool:
    """Returns whether a config's class is the model's own, which takes `trust_remote_code`."""
    return not type(config).__module__.startswith("transformers.")


def _own_class_name(config: Any) -> str | None:
    return config.auto_map.get("AutoModelForCausalLM") if has_own_code(config) else None
