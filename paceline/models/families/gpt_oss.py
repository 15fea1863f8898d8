"""GPT-OSS."""

from paceline.models.families.base import ModelFamily


class GptOss(ModelFamily):
    model_types = ("gpt_oss",)
