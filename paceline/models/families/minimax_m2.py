"""MiniMax-M2."""

from paceline.models.families.base import ModelFamily


class MiniMaxM2(ModelFamily):
    model_types = ("minimax_m2",)
