"""Gemma 3."""

from paceline.models.families.base import ModelFamily


class Gemma3(ModelFamily):
    model_types = ("gemma3", "gemma3_text")
