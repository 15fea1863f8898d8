"""Nemotron-H and Nemotron 3, which mix Mamba-2, attention and experts."""

from typing import Any

from paceline.models.families.base import HEADS, ModelFamily


class NemotronH(ModelFamily):
    model_types = ("nemotron_h",)
    lora_excluded = ("out_proj",)  # peft refuses it, as fused kernels would bypass its adapter.
    tensor_parallel_sizes = (*HEADS, "intermediate_size", "mamba_num_heads", "n_groups")

    def joined_tensors(self, config: Any) -> dict[str, list[int]]:
        inner = config.mamba_num_heads * config.mamba_head_dim
        convolved = [inner, *[config.n_groups * config.ssm_state_size] * 2]
        return {".conv1d.": convolved, ".in_proj.": [inner, *convolved, config.mamba_num_heads]}
