"""Finds out how an image of a given size appears in a prompt."""

import functools
from typing import Any, NamedTuple

import numpy as np

from paceline.errors import first_line
from paceline.images import Image, ImageError
from paceline.models.vision.outer import Skeleton
from paceline.models.vision.processor import Processed, Processor

_CHEAPLY: dict[str, Any] = {"do_rescale": False, "do_normalize": False, "resample": 0}


class Layout(NamedTuple):
    """How any image of one size appears in a prompt."""

    tokens: list[int]
    """What replaces the marker that a chat template writes."""
    run: np.ndarray
    """The part of that from the first placeholder to the last. Tags for rows may lie between."""
    mrope_deltas: np.ndarray
    """What the run adds to its positions, as [axes, run + 1]. The last is for all that follows."""


class Layouts:
    """Asks the processor and the model about blank images, so no real one has to be decoded."""

    def __init__(self, processor: Processor, skeleton: Skeleton, token: int) -> None:
        self._processor, self._skeleton, self._token = processor, skeleton, token
        self._cached = functools.lru_cache(1024)(self._find)

    def __getitem__(self, image: Image) -> Layout:
        return self._cached(image.height, image.width)

    def count(self, height: int, width: int) -> int:
        """Returns the number of placeholders for an image of this size."""
        return int(np.count_nonzero(self._cached(height, width).run == self._token))

    def _find(self, height: int, width: int) -> Layout:
        try:
            found = self._processor([Image.blank(height, width)], between="", **_CHEAPLY)
        except Exception as error:
            cause = first_line(error)
            raise ImageError(f"the model takes no image of {width} x {height}: {cause}") from None
        if any(one.shape[:2] == (1, len(found.tokens)) for one in found.geometry.values()):
            raise ImageError("it reads them otherwise than as tokens, such as by cross-attention")
        first, last = np.flatnonzero(np.equal(found.tokens, self._token))[[0, -1]]
        types = {name: [*values, 0] for name, values in found.token_types.items()}
        before_text = Processed([*found.tokens, 0], types, found.pixel_inputs)
        positions = self._skeleton.positions(before_text)[:, first : last + 2]
        deltas = (positions - np.arange(first, last + 2)).astype(np.int32)
        return Layout(found.tokens, np.array(found.tokens[first : last + 1], np.int32), deltas)
