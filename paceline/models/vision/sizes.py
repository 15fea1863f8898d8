"""Finds the size at which an image stays within `model.max_image_tokens`."""

import functools
import math
from collections.abc import Callable
from typing import Any

from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as squares

Resize = Callable[[int, int], tuple[int, int]]
"""Maps the height and width of a file to those of the image that goes to the processor."""

_PIXELS_A_TOKEN = 32 * 32
_LEAST_MAX_PIXELS = 1 << 21
_TRIES = 8


def max_pixels(max_tokens: int) -> int:
    """Returns the most pixels in one image, as some models take any size for few tokens."""
    return max(_LEAST_MAX_PIXELS, max_tokens * _PIXELS_A_TOKEN)


def limit(processor: Any, count: Callable[[int, int], int], max_tokens: int) -> Resize:
    """Lowers a processor's settings to the limit. `count` gives the tokens for an image's size."""
    pixels = processor.image_processor
    if isinstance(pixels, squares.Qwen2VLImageProcessorPil):
        return _in_squares(pixels, max_tokens)
    if getattr(pixels, "max_image_size", None):  # It enlarges any image to the most tiles.
        across = math.isqrt(max(1, max_tokens // processor.image_seq_len - 1))  # One is the whole.
        edge = across * pixels.max_image_size["longest_edge"]
        pixels.size.longest_edge = min(pixels.size.longest_edge, edge)
    if getattr(pixels, "max_patches", None):  # It chooses the tiles by an image's shape.
        tiles = max(1, max_tokens // processor.image_seq_length - 1)
        pixels.max_patches = min(pixels.max_patches, tiles)
    return functools.partial(_by_trial, count, max_tokens)


def _in_squares(pixels: Any, max_tokens: int) -> Resize:
    """Takes over the processor's own resizing, so that only the pixels that it uses travel."""
    side, size = pixels.patch_size * pixels.merge_size, pixels.size
    size.longest_edge = most = min(size.longest_edge or 1 << 30, max_tokens * side**2)
    size.shortest_edge = least = min(size.shortest_edge or 4 * side**2, most)
    pixels.do_resize = False
    return lambda height, width: squares.smart_resize(height, width, side, least, most)


def _by_trial(
    count: Callable[[int, int], int], max_tokens: int, height: int, width: int
) -> tuple[int, int]:
    """Returns the first size that fits. If none does, the image keeps its detail."""

    def scaled(scale: float) -> tuple[int, int]:
        return max(1, int(height * scale)), max(1, int(width * scale))

    scale = first = min(1, math.sqrt(max_pixels(max_tokens) / (height * width)))
    for _ in range(_TRIES):
        if (tokens := count(*scaled(scale))) <= max_tokens:
            return scaled(scale)
        scale *= min(0.9, math.sqrt(max_tokens / tokens))
        if min(height, width) * scale < 1:
            break
    return scaled(first)
