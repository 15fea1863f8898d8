"""Gemma 4."""

from paceline.models.families.base import ModelFamily


class Gemma4(ModelFamily):
    model_types = ("gemma4", "gemma4_text")
