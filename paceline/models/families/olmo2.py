"""OLMo 2."""

from paceline.models.families.base import ModelFamily


class Olmo2(ModelFamily):
    model_types = ("olmo2",)
