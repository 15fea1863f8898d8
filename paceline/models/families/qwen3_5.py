"""Qwen3.5 and Qwen3-Next, which mix Gated DeltaNet with attention."""

from paceline.models.families.base import ModelFamily


class Qwen35(ModelFamily):
    model_types = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
