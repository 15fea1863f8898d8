"""The first Gemma. Later ones are other architectures."""

from paceline.models.families.base import ModelFamily


class Gemma(ModelFamily):
    model_types = ("gemma",)
