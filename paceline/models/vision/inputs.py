"""Puts the features of a flat batch's images in the place of their tokens."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.models.vision.outer import decoder_inputs
from paceline.models.vision.processor import Processed

_PLACEHOLDER_IDS = "image_token_id", "video_token_id", "audio_token_id"


@dataclass(frozen=True)
class MultiModalInputs:
    """Holds the images of a flat batch, ready for the vision tower."""

    is_image: np.ndarray
    """Whether each token stands for a feature of an image."""
    mrope_deltas: np.ndarray
    """What to add to each token's position, as [axes, tokens]."""
    images: Processed
    """All the images as if in one prompt. It is a blank one if the batch has none."""
    bidirectional_spans: Sequence[tuple[int, int]]
    """The start and stop of each run of tokens that all see each other."""
    only_in_windows: bool
    """Whether they do so only in the layers that have a sliding window."""

    def inputs(self, model: Any, tokens: Tensor, positions: Tensor) -> dict[str, Any]:
        """Runs the vision tower, and returns the language model's arguments."""
        device, dtype = tokens.device, model.get_input_embeddings().weight.dtype
        is_image = torch.as_tensor(self.is_image, device=device)[None]
        positions = positions + torch.as_tensor(self.mrope_deltas, device=device)
        given = {"position_ids": positions[:, None] if len(positions) > 1 else positions}
        given |= dict.fromkeys(self.images.token_types, is_image.long())
        pixel_inputs = {
            name: value.to(device, dtype if value.is_floating_point() else None)
            for name, value in self.images.pixel_inputs.items()
        }
        if self.is_image.any():
            return _merged(model, tokens[None], is_image, given | pixel_inputs)
        # Under FSDP every rank must use every weight, so the blank image is added times zero.
        found = _merged(model, tokens[None], is_image, given)
        pixel_inputs |= {n: tokens.new_tensor([v]) for n, v in self.images.token_types.items()}
        blank = decoder_inputs(
            model, input_ids=tokens.new_tensor([self.images.tokens]), **pixel_inputs
        )
        zero = sum((0 * one).sum() for one in _features(blank))
        return found | {"inputs_embeds": found["inputs_embeds"] + zero}


def _merged(model: Any, tokens: Tensor, is_image: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    # A model may sample a placeholder, which is then text like any other. Its forward pass would
    # look for a feature for it, so only the embeddings get to see such a token.
    ids = [getattr(model.config, name, None) for name in _PLACEHOLDER_IDS]
    is_stray = torch.isin(tokens, tokens.new_tensor([*filter(None, ids)])) & ~is_image

    def restore(_: Any, inputs: tuple[Tensor]) -> Tensor:
        return torch.where(is_stray, tokens, inputs[0])

    with contextlib.ExitStack() as hooks:
        for module in model.get_decoder().modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_pre_hook(restore))
        found = decoder_inputs(model, input_ids=tokens.masked_fill(is_stray, 0), **given)
    found.pop("attention_mask", None)
    return {name: value for name, value in found.items() if isinstance(value, Tensor | list)}


def _features(inputs: dict[str, Any]) -> list[Tensor]:
    values = (one for v in inputs.values() for one in (v if isinstance(v, list) else [v]))
    return [one for one in values if isinstance(one, Tensor) and one.requires_grad]
