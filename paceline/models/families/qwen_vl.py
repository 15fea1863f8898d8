"""Qwen2.5-VL and Qwen3-VL."""

from typing import Any

from paceline.models.families.base import HEADS, ModelFamily


class Qwen3Vl(ModelFamily):
    model_types = ("qwen3_vl",)
    keeps_file_names = True
    tensor_parallel_sizes = (*HEADS, "intermediate_size")


class Qwen25Vl(ModelFamily):
    model_types = ("qwen2_5_vl",)
    keeps_file_names = True
    tensor_parallel_sizes = ("intermediate_size",)

    def narrow_layer(self, layer: Any, tp_size: int) -> None:
        """Narrows the attention, which would make its heads wider if the config had fewer."""
        for name, parameter in layer.self_attn.named_parameters():
            parameter.data = parameter.data.chunk(tp_size, int(name == "o_proj.weight"))[0]
