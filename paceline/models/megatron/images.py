"""Carries what a vision tower made of a batch's images into the first pipeline stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from paceline.models.vision import MultiModalInputs
from paceline.torch_utils.devices import to_device


@dataclass(frozen=True)
class ImageFeatures:
    """The features of the images among a run of tokens. It may begin or end within an image."""

    is_image: np.ndarray
    rows: Tensor
    """[1 + layers, image tokens, hidden]: embeddings, and what DeepStack adds after each layer."""

    @classmethod
    def of(cls, model: Any, images: MultiModalInputs, tokens: Tensor) -> Self:
        """Runs the vision tower of a Transformers model."""
        found = images.inputs(model, tokens, torch.zeros_like(tokens))
        embeds = found["inputs_embeds"][0, images.is_image]
        return cls(
            images.is_image, torch.stack([embeds, *found.get("deepstack_visual_embeds", ())])
        )

    @classmethod
    def spread(cls, parts: Sequence[tuple[int, Self]], size: int) -> Self:
        """Joins runs that start at the given tokens of a batch of `size` tokens."""
        is_image = np.zeros(size, bool)
        for start, part in parts:
            is_image[start : start + len(part.is_image)] = part.is_image
        return cls(is_image, torch.cat([part.rows for _, part in parts], 1))

    def between(self, start: int, stop: int) -> Self:
        first, last = (int(self.is_image[:end].sum()) for end in (start, stop))
        return type(self)(self.is_image[start:stop], self.rows[:, first:last])

    def inputs(self, embeds: Tensor) -> dict[str, Any]:
        """Returns the language model's arguments, given embeddings as [1, tokens, hidden]."""
        mask = to_device(self.is_image, embeds.device).bool()[None]
        found: dict[str, Any] = {"inputs_embeds": embeds.index_put([mask], self.rows[0])}
        if len(self.rows) > 1:
            found |= {"visual_pos_masks": mask, "deepstack_visual_embeds": list(self.rows[1:])}
        return found
