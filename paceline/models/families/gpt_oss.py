"""GPT-OSS."""

from paceline.models.families.base import HEADS, ModelFamily


class GptOss(ModelFamily):
    model_types = ("gpt_oss",)
    tensor_parallel_sizes = HEADS
