"""Qwen2.5-VL and Qwen3-VL. An image is a grid of tokens, with positions in three axes (M-RoPE)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paceline.images import MAX_ASPECT_RATIO, Image, Source
from paceline.models.families.base import ModelFamily
from paceline.models.vision import Segment, Tokens, Vision


class QwenVision(Vision):
    """Resizes each image to whole squares of `side` pixels, and gives each square a token."""

    def __init__(self, folder: Path, config: Any, max_image_tokens: int) -> None:
        # The other processor needs torchvision, and would resize a little differently.
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

        given = qwen.Qwen2VLImageProcessorPil.get_image_processor_dict(folder)[0]
        size = given.get("size") or {}
        area = (config.vision_config.patch_size * config.vision_config.spatial_merge_size) ** 2
        most = given.get("max_pixels") or size.get("longest_edge") or 1 << 30
        most = min(most, max_image_tokens * area)
        least = min(given.get("min_pixels") or size.get("shortest_edge") or 4 * area, most)
        given = {key: value for key, value in given.items() if not key.endswith("_pixels")}
        given["size"] = {"shortest_edge": least, "longest_edge": most}
        self.processor = qwen.Qwen2VLImageProcessorPil.from_dict(given)
        self.token = config.image_token_id
        self.side = self.processor.patch_size * self.processor.merge_size
        self._resize = lambda *size: qwen.smart_resize(*size, self.side, least, most)
        self._max_pixels = max(most, MAX_ASPECT_RATIO * self.side**2)

    def open(self, source: Source) -> Image:
        return Image.open(source, self._resize)

    def has_valid_size(self, image: Image) -> bool:
        is_whole = image.height % self.side == 0 and image.width % self.side == 0
        return is_whole and 0 < image.height * image.width <= self._max_pixels

    def num_image_tokens(self, image: Image) -> int:
        return (image.height // self.side) * (image.width // self.side)

    def mrope_deltas(self, tokens: Tokens, images: Sequence[Image]) -> np.ndarray:
        deltas = np.zeros((3, len(tokens) + 1), np.int64)
        for start, image in self.image_offsets(tokens, images):
            grid = np.indices((1, image.height // self.side, image.width // self.side))
            count = self.num_image_tokens(image)
            deltas[:, start : start + count] += grid.reshape(3, -1) - np.arange(count)
            deltas[:, start + count :] += max(grid.shape[2:]) - count
        return deltas

    def patches(self, images: Sequence[Image]) -> tuple[Any, Any]:
        arrays = [np.frombuffer(i.rgb, np.uint8).reshape(i.height, i.width, 3) for i in images]
        found = self.processor(
            arrays, do_resize=False, input_data_format="channels_last", return_tensors="pt"
        )
        return found["pixel_values"], found["image_grid_thw"]

    def multimodal_inputs(self, segments: Sequence[Segment]) -> "_Inputs":
        deltas, masks, images = [], [], list[Image]()
        for tokens, own, start, stop in segments:
            read = np.arange(start, stop).clip(max=len(tokens))
            deltas.append(self.mrope_deltas(tokens, own)[:, read])
            # A model may sample the image token too, and it is then text like any other.
            masks.append(np.append(np.equal(tokens, self.token) & bool(own), False)[read])
            images += () if start else own
        # With no image, a blank one goes through the tower, so that all ranks use every weight.
        images = images or [Image.raw(self.side, self.side, bytes(3 * self.side**2))]
        return _Inputs(np.concatenate(deltas, -1), np.concatenate(masks), *self.patches(images))


@dataclass(frozen=True)
class _Inputs:
    mrope_deltas: np.ndarray
    image_mask: np.ndarray
    pixel_values: Any
    grids: Any

    def inputs(self, model: Any, tokens: Any, positions: Any) -> dict[str, Any]:
        import torch

        def joined(features: Any) -> torch.Tensor:
            whole = features if torch.is_tensor(features) else torch.cat(list(features))
            return whole[: int(self.image_mask.sum())]

        parts = (torch.as_tensor(part).to(tokens.device) for part in vars(self).values())
        deltas, mask, pixel_values, grids = parts
        features = model.base_model.get_image_features(pixel_values, grids)
        embeds = model.get_input_embeddings()(tokens)
        embeds = embeds.index_put([mask], joined(features.pooler_output))
        inputs = {"inputs_embeds": embeds[None], "position_ids": (positions + deltas)[:, None]}
        if layers := getattr(features, "deepstack_features", None):  # Qwen3-VL adds them later.
            inputs["deepstack_visual_embeds"] = [joined(layer) for layer in layers]
            inputs["visual_pos_masks"] = mask[None]
        return inputs


class QwenVl(ModelFamily):
    model_types = ("qwen2_5_vl", "qwen3_vl")
    vision = QwenVision
    keeps_file_names = True
