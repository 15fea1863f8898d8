"""MiniMax-M2."""

from paceline.models.families.base import HEADS, ModelFamily


class MiniMaxM2(ModelFamily):
    model_types = ("minimax_m2",)
    tensor_parallel_sizes = HEADS
