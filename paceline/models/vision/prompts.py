"""Writes images into a prompt's tokens, and finds them there again."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paceline.images import MAX_IMAGES, MAX_PROMPT_PIXELS, Image, ImageError, Source
from paceline.models.vision import sizes
from paceline.models.vision.inputs import MultiModalInputs
from paceline.models.vision.layouts import Layouts
from paceline.models.vision.outer import Skeleton
from paceline.models.vision.processor import Processor
from paceline.types import Ids

Tokens = Sequence[int] | Ids
Segment = tuple[Tokens, Sequence[Image], int, int]
"""Tokens, the images in them, and the positions from which and up to which a sequence is read.
The sequence may go on past these tokens, with text."""


class Vision:
    """Turns images into placeholder tokens in a prompt, and into the vision tower's inputs."""

    def __init__(self, folder: Path, config: Any, tokenizer: Any, max_image_tokens: int) -> None:
        self.processor, self._tokenizer = Processor(folder, config, tokenizer), tokenizer
        self.marker: int = tokenizer.convert_tokens_to_ids(self.processor.stock.image_token)
        """The id of the token that a chat template writes for an image."""
        self.token: int = config.image_token_id
        """The id of the placeholder, which stands for one feature of an image."""
        self._special = {i for i, one in tokenizer.added_tokens_decoder.items() if one.special}
        self._special |= {self.marker, self.token}
        skeleton = Skeleton(config)
        self._layouts = Layouts(self.processor, skeleton, self.token)
        self._max_pixels = sizes.max_pixels(max_image_tokens)
        self._resize = sizes.limit(self.processor.stock, self._layouts.count, max_image_tokens)
        self.blank = Image.blank(*self._resize(64, 64))
        self.bidirectional_layers = self._probe(skeleton)
        """The types of layer in which the tokens of an image all see each other."""
        self._only_in_windows = self.bidirectional_layers == {"sliding_attention"}

    def open(self, source: Source) -> Image:
        return Image.open(source, self._resize)

    def num_image_tokens(self, image: Image) -> int:
        return self._layouts.count(image.height, image.width)

    def expand(self, tokens: list[int], images: Sequence[Image]) -> list[int]:
        """Replaces the marker that a chat template writes for each image, as the processor does."""
        markers = [index for index, token in enumerate(tokens) if token == self.marker]
        if len(markers) != len(images):
            raise ImageError(
                f"the prompt has {len(images)} images, but {len(markers)} image tokens "
                "after the chat template"
            )
        texts = [tokens[a + 1 : b] for a, b in zip([-1, *markers], [*markers, None], strict=True)]
        found = texts[0]
        for image, text in zip(images, texts[1:], strict=True):
            found = self._join(found, self._layouts[image].tokens)
            found = self._join(found, text)
        if found.count(self.token) != sum(map(self.num_image_tokens, images)):
            raise ImageError("the prompt's text holds the model's image token")
        self.check(found, images)
        return found

    def check(self, tokens: Tokens, images: Sequence[Image]) -> None:
        """Raises unless `tokens` hold these images, within the limits."""
        areas = [image.height * image.width for image in images]
        if sum(areas) > MAX_PROMPT_PIXELS:
            raise ImageError(f"a prompt's images may have {MAX_PROMPT_PIXELS:,} pixels in all")
        if len(images) > MAX_IMAGES or not all(0 < area <= self._max_pixels for area in areas):
            raise ImageError("there are too many images, or one has a size that the model lacks")
        # An engine decodes from the last token.
        if len(tokens) in [stop for _, stop in self.spans(tokens, images)]:
            raise ImageError("a prompt cannot end within an image")

    def spans(self, tokens: Tokens, images: Sequence[Image]) -> Iterator[tuple[int, int]]:
        """Yields where each image starts and stops. A placeholder outside of these is text."""
        ids, stop = np.asarray(tokens), 0
        starts = iter(np.flatnonzero(ids == self.token).tolist())
        for image in images:
            run = self._layouts[image].run
            fitting = (
                i for i in starts if i >= stop and np.array_equal(ids[i : i + len(run)], run)
            )
            if (start := next(fitting, None)) is None:
                raise ImageError("the prompt's image tokens do not match its images")
            yield start, (stop := start + len(run))

    def mrope_deltas(self, tokens: Tokens, images: Sequence[Image]) -> np.ndarray:
        """Returns [axes, tokens + 1]: what to add to each token's index for its rotary position.
        The last entry holds for all that follows."""
        deltas = np.zeros((len(self._layouts[self.blank].mrope_deltas), len(tokens) + 1), np.int64)
        for image, (start, stop) in zip(images, self.spans(tokens, images), strict=True):
            own = self._layouts[image].mrope_deltas
            deltas[:, start:stop] += own[:, :-1]
            deltas[:, stop:] += own[:, -1:]
        return deltas

    def multimodal_inputs(self, segments: Sequence[Segment]) -> MultiModalInputs:
        """Prepares a flat batch. A segment holds an image whole, or not at all."""
        deltas, masks, images = [], [], list[Image]()
        for tokens, own, start, stop in segments:
            read = np.arange(start, stop).clip(max=len(tokens))
            deltas.append(self.mrope_deltas(tokens, own)[:, read])
            masks.append(self._is_image(tokens, own)[read])
            spans = zip(own, self.spans(tokens, own), strict=True)
            images += [image for image, (first, _) in spans if start <= first < stop]
        is_image = np.concatenate(masks)
        return MultiModalInputs(
            is_image,
            np.concatenate(deltas, -1),
            self.processor(images or [self.blank]),
            _runs(is_image) if self.bidirectional_layers else (),
            self._only_in_windows,
        )

    def _is_image(self, tokens: Tokens, images: Sequence[Image]) -> np.ndarray:
        """Returns whether each token is the placeholder of an image, and False for what follows."""
        mask = np.zeros(len(tokens) + 1, bool)
        for start, stop in self.spans(tokens, images):
            mask[start:stop] = np.equal(tokens[start:stop], self.token)
        return mask

    def _join(self, left: list[int], right: list[int]) -> list[int]:
        """Tokenises plain text that meets as one, since the processor works on the text."""
        a, b = (
            next((n for n, token in enumerate(side) if token in self._special), len(side))
            for side in (left[::-1], right)
        )
        if not (a and b):
            return left + right
        text = self._tokenizer.decode(left[-a:] + right[:b], clean_up_tokenization_spaces=False)
        return left[:-a] + self._tokenizer.encode(text, add_special_tokens=False) + right[b:]

    def _probe(self, skeleton: Skeleton) -> set[str]:
        """Raises unless the stock model reads two images just as it would be shown them here."""
        images = [self.blank, Image.blank(*self._resize(64, 128))]
        stock, text = self.processor(images), f"{self.processor.stock.image_token}a" * 2
        tokens = self.expand(self._tokenizer.encode(text, add_special_tokens=False), images)
        is_image = self._is_image(tokens, images)[:-1]
        if tokens != stock.tokens or any(t != [*is_image] for t in stock.token_types.values()):
            raise ImageError("its processor marks more than each image on its own")
        deltas = self.mrope_deltas(tokens, images)
        shifts = skeleton.positions(stock) - np.arange(len(tokens))
        if (shifts != deltas[:, :-1]).any() or np.ptp(deltas[:, -1]):
            raise ImageError("it numbers the positions around an image in a way of its own")
        within = np.zeros((len(tokens), len(tokens)), bool)
        for start, stop in _runs(is_image):
            within[start:stop, start:stop] = True
        masks = skeleton.sees_ahead(stock)
        layers = {kind for kind, mask in masks.items() if mask.any()}
        is_known = layers in (set(), set(masks), {"sliding_attention"})
        if not is_known or any((masks[kind] != np.triu(within, 1)).any() for kind in layers):
            raise ImageError("it attends to images with a mask of its own")
        return layers


def _runs(mask: np.ndarray) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
