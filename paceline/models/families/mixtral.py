"""Mixtral, which is Mistral's mixture of experts."""

from paceline.models.families.base import ModelFamily


class Mixtral(ModelFamily):
    model_types = ("mixtral",)
