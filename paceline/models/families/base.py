"""Defines what a model family declares. To add one, subclass `ModelFamily` in a new file here."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

HEADS = "num_attention_heads", "num_key_value_heads"


class Weight(NamedTuple):
    """The Transformers tensors that make up one Megatron parameter, and how ranks shard it."""

    sharding: Literal["replicated", "qkv", "attention_out", "gate_up", "down"]
    name: str
    """In a layer, it follows `model.layers.N.`. `{}` stands for each of q, k, v or gate, up."""


class ModelFamily:
    """What each back end supports for some architectures. The defaults suit any causal LM."""

    model_types: tuple[str, ...] = ()
    """The values of `model_type` in config.json that this family covers."""
    lora_excluded: tuple[str, ...] = ()
    """The last parts of the names of linear layers that cannot take an adapter."""
    keeps_file_names = False
    """Whether Transformers is known to rename no tensor as it loads, but for fusing experts."""
    fuses_experts = False
    """Whether the files hold a tensor for each expert, where a loaded model has one for all."""
    megatron_weights: Mapping[str, Weight] = {}
    """If Megatron's own layers express the architecture, each of their parameters, by its name
    without `decoder.layers.N.`."""
    tensor_parallel_sizes: tuple[str, ...] = ()
    """If Megatron runs Transformers' layers instead, the config's sizes that its ranks divide."""

    def megatron_config(self, config: Any) -> dict[str, Any]:
        """Returns the arguments to `TransformerConfig` for Megatron's own layers, but for sizes."""
        return {}

    def megatron_lacks(self, config: Any) -> str | None:
        """Names the feature of this Transformers config that Megatron cannot run, if any."""
        return None if self.tensor_parallel_sizes else f"the {config.model_type} architecture"

    def narrow_layer(self, layer: Any, tp_size: int) -> None:
        """Makes a shard of whatever in a layer cannot be built from a config with smaller sizes."""

    def joined_tensors(self, config: Any) -> dict[str, list[int]]:
        """Returns the sizes of the parts of each tensor that joins several, by part of its name.

        Under tensor parallelism a rank has a share of each part.
        """
        return {}
