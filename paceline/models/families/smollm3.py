"""SmolLM3. Earlier SmolLM models are Llamas."""

from paceline.models.families.base import ModelFamily


class SmolLm3(ModelFamily):
    model_types = ("smollm3",)
