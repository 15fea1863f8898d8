"""LFM2 and LFM2.5, which mix short convolutions with attention."""

from paceline.models.families.base import ModelFamily


class Lfm2(ModelFamily):
    model_types = ("lfm2", "lfm2_moe")
