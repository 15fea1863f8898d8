"""Defines what a model that takes images provides, through its family. Imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from paceline.images import MAX_IMAGES, MAX_PROMPT_PIXELS, Image, ImageError, Source
from paceline.types import Ids

Tokens = Sequence[int] | Ids
Segment = tuple[Tokens, Sequence[Image], int, int]
"""A prompt, its images, and the positions from which and up to which its sequence is read."""


class MultiModalInputs(Protocol):
    def inputs(self, model: Any, tokens: Any, positions: Any) -> dict[str, Any]:
        """Runs the vision tower, and returns the language model's arguments for a flat batch."""


class Vision(ABC):
    """Turns images into placeholder tokens in a prompt, and into the vision tower's inputs."""

    processor: Any
    token: int
    """The id of the placeholder token."""

    @abstractmethod
    def __init__(self, folder: Path, config: Any, max_image_tokens: int) -> None: ...

    @abstractmethod
    def open(self, source: Source) -> Image: ...

    @abstractmethod
    def has_valid_size(self, image: Image) -> bool: ...

    @abstractmethod
    def num_image_tokens(self, image: Image) -> int: ...

    @abstractmethod
    def mrope_deltas(self, tokens: Tokens, images: Sequence[Image]) -> np.ndarray:
        """Returns [3, tokens + 1]: what to add to each token's index for its time, row and column.
        The last entry holds for all that follows the prompt."""

    @abstractmethod
    def patches(self, images: Sequence[Image]) -> tuple[Any, Any]:
        """Returns the tower's input tensors: pixel values, and each image's grid of patches."""

    @abstractmethod
    def multimodal_inputs(self, segments: Sequence[Segment]) -> MultiModalInputs:
        """Prepares a flat batch. A segment holds all of its prompt's images, or none."""

    def expand(self, tokens: list[int], images: Sequence[Image]) -> list[int]:
        """Repeats the one placeholder that a chat template writes for an image, to fit its size."""
        if tokens.count(self.token) != len(images):
            raise ImageError(
                f"the prompt has {len(images)} images, but {tokens.count(self.token)} image tokens "
                "after the chat template"
            )
        if sum(image.height * image.width for image in images) > MAX_PROMPT_PIXELS:
            raise ImageError(f"a prompt's images may have {MAX_PROMPT_PIXELS:,} pixels in all")
        self._check_end(tokens)
        counts = map(self.num_image_tokens, images)
        return [t for t in tokens for _ in range(next(counts) if t == self.token else 1)]

    def check(self, tokens: Tokens, images: Sequence[Image]) -> None:
        """Raises unless `tokens` could have come from `expand`."""
        if len(images) > MAX_IMAGES or not all(map(self.has_valid_size, images)):
            raise ImageError("there are too many images, or one has a size that the model lacks")
        is_image = np.equal(tokens, self.token)
        if is_image.sum() != sum(map(self.num_image_tokens, images)) or not all(
            is_image[start : start + self.num_image_tokens(image)].all()
            for start, image in self.image_offsets(tokens, images)
        ):
            raise ImageError("the prompt's image tokens do not match its images")
        self._check_end(tokens)

    def _check_end(self, tokens: Tokens) -> None:
        if len(tokens) and tokens[-1] == self.token:  # An engine decodes from the last token.
            raise ImageError("a prompt cannot end within an image")

    def image_offsets(self, tokens: Tokens, images: Sequence[Image]) -> Iterator[tuple[int, Image]]:
        """Yields the index of each image's first token, and the image."""
        indices, seen = np.flatnonzero(np.equal(tokens, self.token)), 0
        for image in images:
            yield int(indices[seen]), image
            seen += self.num_image_tokens(image)
