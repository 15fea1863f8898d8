"""Qwen3-MoE."""

from paceline.models.families.base import HEADS, ModelFamily


class Qwen3Moe(ModelFamily):
    model_types = ("qwen3_moe",)
    keeps_file_names = True
    fuses_experts = True
    tensor_parallel_sizes = (*HEADS, "intermediate_size")
