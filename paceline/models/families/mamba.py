"""Mamba, and hybrids of Mamba and attention."""

from paceline.models.families.base import ModelFamily


class Mamba(ModelFamily):
    model_types = ("falcon_h1", "falcon_mamba", "mamba", "mamba2")
    lora_excluded = ("out_proj",)  # peft refuses it, as fused kernels would bypass its adapter.
