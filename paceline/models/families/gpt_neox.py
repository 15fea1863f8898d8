"""GPT-NeoX and Pythia."""

from paceline.models.families.base import ModelFamily


class GptNeoX(ModelFamily):
    model_types = ("gpt_neox",)
