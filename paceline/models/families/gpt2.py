"""GPT-2."""

from paceline.models.families.base import ModelFamily


class Gpt2(ModelFamily):
    model_types = ("gpt2",)
