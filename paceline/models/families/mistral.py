"""Mistral's dense models."""

from paceline.models.families.base import ModelFamily


class Mistral(ModelFamily):
    model_types = ("mistral",)
    keeps_file_names = True
    vllm_refit_tested = True
    vllm_loads_in_place = True
