"""How Qwen2.5-VL and Qwen3-VL see: an image is a grid of tokens, with positions in three axes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from paceline.images import (
    MAX_ASPECT_RATIO,
    MAX_IMAGES,
    MAX_PROMPT_PIXELS,
    Image,
    ImageError,
    Source,
)
from paceline.types import Ids

Tokens = Sequence[int] | Ids


@dataclass(frozen=True)
class Vision:
    processor: Any
    token: int
    """Holds the place of each cell of an image."""

    @classmethod
    def load(cls, folder: Path, config: Any, most_tokens: int) -> Self:
        # The other processor needs torchvision, and would resize a little differently.
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
            Qwen2VLImageProcessorPil,
        )

        given = Qwen2VLImageProcessorPil.get_image_processor_dict(folder)[0]
        size = given.get("size") or {}
        cell = (config.vision_config.patch_size * config.vision_config.spatial_merge_size) ** 2
        most = min(
            given.get("max_pixels") or size.get("longest_edge") or 1 << 30, most_tokens * cell
        )
        least = min(given.get("min_pixels") or size.get("shortest_edge") or 4 * cell, most)
        given = {key: value for key, value in given.items() if not key.endswith("_pixels")}
        given["size"] = {"shortest_edge": least, "longest_edge": most}
        return cls(Qwen2VLImageProcessorPil.from_dict(given), config.image_token_id)

    @property
    def side(self) -> int:
        """Of a cell, in pixels."""
        return self.processor.patch_size * self.processor.merge_size

    def open(self, source: Source) -> Image:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        bounds = self.processor.size["shortest_edge"], self.processor.size["longest_edge"]
        return Image.open(source, lambda *size: smart_resize(*size, self.side, *bounds))

    def num_image_tokens(self, image: Image) -> int:
        return (image.height // self.side) * (image.width // self.side)

    def expand(self, tokens: list[int], images: Sequence[Image]) -> list[int]:
        """From one token an image, as a chat template writes them, to one a cell."""
        if tokens.count(self.token) != len(images):
            raise ImageError(
                f"the prompt has {len(images)} images, but {tokens.count(self.token)} image tokens "
                "after the chat template"
            )
        if sum(image.height * image.width for image in images) > MAX_PROMPT_PIXELS:
            raise ImageError(f"a prompt's images may have {MAX_PROMPT_PIXELS:,} pixels in all")
        counts = map(self.num_image_tokens, images)
        return [t for t in tokens for _ in range(next(counts) if t == self.token else 1)]

    def check(self, tokens: Tokens, images: Sequence[Image]) -> None:
        """That `tokens` could have come from `expand`."""
        largest, is_cell = self.processor.size["longest_edge"], np.equal(tokens, self.token)
        sizes = [(image.height, image.width) for image in images]
        if len(sizes) > MAX_IMAGES or any(
            h % self.side
            or w % self.side
            or not 0 < h * w <= max(largest, MAX_ASPECT_RATIO * self.side**2)
            for h, w in sizes
        ):
            raise ImageError("there are too many images, or one has a size that the model lacks")
        if is_cell.sum() != sum(map(self.num_image_tokens, images)) or not all(
            is_cell[start : start + self.num_image_tokens(image)].all()
            for start, image in self.places(tokens, images)
        ):
            raise ImageError("the prompt's image tokens do not match its images")

    def places(self, tokens: Tokens, images: Sequence[Image]) -> Iterator[tuple[int, Image]]:
        """Each image, after the index of its first token."""
        num_image_tokens, seen = np.flatnonzero(np.equal(tokens, self.token)), 0
        for image in images:
            yield int(num_image_tokens[seen]), image
            seen += self.num_image_tokens(image)

    def mrope_deltas(self, tokens: Tokens, images: Sequence[Image]) -> np.ndarray:
        """[3, tokens + 1]: what to add to each token's index for its time, row and column.
        The last holds for all that follows the prompt."""
        mrope_deltas = np.zeros((3, len(tokens) + 1), np.int64)
        for start, image in self.places(tokens, images):
            grid = np.indices((1, image.height // self.side, image.width // self.side))
            count = self.num_image_tokens(image)
            mrope_deltas[:, start : start + count] += grid.reshape(3, -1) - np.arange(count)
            mrope_deltas[:, start + count :] += max(grid.shape[2:]) - count
        return mrope_deltas

    def patches(self, images: Sequence[Image]) -> tuple[Tensor, Tensor]:
        """The vision tower's input: pixel values, and each image's grid of patches."""
        arrays = [np.frombuffer(i.rgb, np.uint8).reshape(i.height, i.width, 3) for i in images]
        found = self.processor(
            arrays, do_resize=False, input_data_format="channels_last", return_tensors="pt"
        )
        return found["pixel_values"], found["image_grid_thw"]

    def multimodal_inputs(
        self, segments: Sequence[tuple[Tokens, Sequence[Image], int, int]]
    ) -> "MultiModalInputs":
        """Of a flat batch. A segment is a prompt, its images, and the positions from which and up
        to which its sequence is read. It holds all of those images, or none."""
        mrope_deltas, is_cell, images = [], [], list[Image]()
        for tokens, own, start, stop in segments:
            read = np.arange(start, stop).clip(max=len(tokens))
            mrope_deltas.append(self.mrope_deltas(tokens, own)[:, read])
            # A model may sample the image token too, and it is then text like any other.
            is_cell.append(np.append(np.equal(tokens, self.token) & bool(own), False)[read])
            images += () if start else own
        images = images or [Image.raw(self.side, self.side, bytes(3 * self.side**2))]
        moved, num_image_tokens = (
            torch.tensor(np.concatenate(parts, -1)) for parts in (mrope_deltas, is_cell)
        )
        return MultiModalInputs(moved, num_image_tokens, *self.patches(images))


@dataclass(frozen=True)
class MultiModalInputs:
    """With no image, a blank one goes through the tower, so that all ranks use every weight."""

    mrope_deltas: Tensor
    is_cell: Tensor
    pixels: Tensor
    grids: Tensor

    def inputs(self, model: Any, tokens: Tensor, positions: Tensor) -> dict[str, Any]:
        """For the language model."""
        mrope_deltas, is_cell, pixels, grids = (
            part.to(tokens.device) for part in vars(self).values()
        )
        seen, count = model.base_model.get_image_features(pixels, grids), int(self.is_cell.sum())
        embedded = model.get_input_embeddings()(tokens)
        embedded = embedded.index_put([is_cell], torch.cat(seen.pooler_output)[:count])
        inputs = {
            "inputs_embeds": embedded[None],
            "position_ids": (positions + mrope_deltas)[:, None],
        }
        if layers := getattr(seen, "deepstack_features", None):  # Qwen3-VL adds them further up.
            inputs["deepstack_visual_embeds"] = [_joined(layer)[:count] for layer in layers]
            inputs["visual_pos_masks"] = is_cell[None]
        return inputs


def _joined(features: Tensor | Sequence[Tensor]) -> Tensor:
    return features if isinstance(features, Tensor) else torch.cat(list(features))


def processor_template(folder: Path) -> str | None:
    """Older folders keep the template that knows images apart from the tokenizer's."""
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes())["chat_template"] if path.exists() else None
