"""Qwen2.5-VL and Qwen3-VL."""

from paceline.models.families.base import ModelFamily


class QwenVl(ModelFamily):
    model_types = ("qwen2_5_vl", "qwen3_vl")
    keeps_file_names = True
