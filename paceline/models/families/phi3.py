"""Phi-3, and the later Phi models that share its architecture."""

from paceline.models.families.base import ModelFamily


class Phi3(ModelFamily):
    model_types = ("phi3",)
