"""Mistral's dense models."""

from paceline.models.families.base import ModelFamily


class Mistral(ModelFamily):
    model_types = ("mistral",)
    keeps_file_names = True
