"""GLM-4.5 to GLM-4.7."""

from paceline.models.families.base import HEADS, ModelFamily


class Glm4Moe(ModelFamily):
    model_types = ("glm4_moe",)
    tensor_parallel_sizes = (*HEADS, "intermediate_size")
