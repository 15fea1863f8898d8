"""Defines what a model family declares. To add one, subclass `ModelFamily` in a new file here."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from paceline.models.vision import Vision


class Weight(NamedTuple):
    """The Transformers tensors that make up one Megatron parameter, and how ranks shard it."""

    sharding: Literal[
        "replicated", "vocabulary", "qkv", "attention_out", "gate_up", "down", "expert"
    ]
    name: str
    """In a layer, it follows `model.layers.N.`. `{}` stands for each of q, k, v or gate, up."""


class ModelFamily:
    """What each back end supports for some architectures. The defaults suit any causal LM."""

    model_types: tuple[str, ...] = ()
    """The values of `model_type` in config.json that this family covers."""
    vision: type[Vision] | None = None
    """The class that prepares images, if the model takes them."""
    lora_excluded: tuple[str, ...] = ()
    """The last parts of the names of linear layers that cannot take an adapter."""
    keeps_file_names = False
    """Whether Transformers is known to rename no tensor as it loads, but for fusing experts."""
    fuses_experts = False
    """Whether the files hold a tensor for each expert, where a loaded model has one for all."""
    vllm_refit_tested = False
    """Whether `rollout.engine=auto` may choose vLLM."""
    vllm_loads_in_place = False
    """Whether vLLM uses the weights just as it loads them, unless it quantises them."""
    vllm_router_module: str | None = None
    """The module of `vllm.model_executor.models` whose router is patched to score in float32."""
    megatron_weights: Mapping[str, Weight] = {}
    """Every Megatron parameter, by its name without `decoder.layers.N.` or an expert's index."""

    def megatron_config(self, config: Any) -> dict[str, Any]:
        """Returns the architecture's arguments to `TransformerConfig`, other than its sizes."""
        raise NotImplementedError

    def megatron_lacks(self, config: Any) -> str | None:
        """Names the feature of this Transformers config that Megatron cannot run, if any."""
        return f"the {config.model_type} architecture"

    def supports_router_replay(self, config: Any) -> bool:
        """Returns whether every layer has a router that `paceline.models.moe` can take over."""
        return False
