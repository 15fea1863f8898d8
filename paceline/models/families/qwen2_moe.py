"""Qwen2-MoE and Qwen1.5-MoE."""

from paceline.models.families.base import ModelFamily


class Qwen2Moe(ModelFamily):
    model_types = ("qwen2_moe",)
    keeps_file_names = True
    fuses_experts = True
