"""SmolVLM and Idefics3."""

from paceline.models.families.base import ModelFamily


class SmolVlm(ModelFamily):
    model_types = ("idefics3",)
