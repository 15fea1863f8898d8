"""OLMo 3."""

from paceline.models.families.base import ModelFamily


class Olmo3(ModelFamily):
    model_types = ("olmo3",)
