"""DeepSeek-V3 and GLM-4.7-Flash, which have latent attention."""

from paceline.models.families.base import HEADS, ModelFamily


class DeepseekV3(ModelFamily):
    model_types = ("deepseek_v3", "glm4_moe_lite")
    tensor_parallel_sizes = (*HEADS, "intermediate_size")
