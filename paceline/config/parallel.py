"""Says how one copy of a model is split over GPUs, for the trainer and for a replica alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class ParallelConfig:
    """The tensor-, pipeline-, expert- and context-parallel sizes of one copy of the model."""

    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    context: int = 1

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Reads `tensor_parallel` and its like from a config section or a command's flags."""
        return cls(*(settings.get(f"{axis}_parallel", 1) for axis in cls.__dataclass_fields__))

    @property
    def world_size(self) -> int:
        """One copy takes this many ranks. Experts are spread over those that split attention."""
        return math.lcm(self.tensor * self.context, self.expert) * self.pipeline
