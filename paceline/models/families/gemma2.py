"""Gemma 2 and VaultGemma."""

from paceline.models.families.base import ModelFamily


class Gemma2(ModelFamily):
    model_types = ("gemma2", "vaultgemma")
