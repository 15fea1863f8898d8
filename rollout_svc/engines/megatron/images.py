"""Shows images to Megatron's engines, which know a prompt by its token ids alone."""

import hashlib
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.models.megatron.images import ImageFeatures
from paceline.models.vision import Vision
from paceline.torch_utils.devices import to_device
from rollout_svc.engines.base import Request


class Span(NamedTuple):
    """The positions of one sequence that a step reads. A cancelled one has no request."""

    request: Request | None
    start: int
    stop: int


class StepImages:
    """Holds the rotary positions and the image features of the next step's tokens."""

    def __init__(self, vision: Vision, model: Any, max_tokens: int) -> None:
        self._vision, self._model, self._text = vision, model, vision.mrope_deltas([], ())
        self._device = next(model.parameters()).device
        self.deltas = torch.zeros(
            len(self._text), max_tokens, dtype=torch.long, device=self._device
        )
        """What to add to each token's position. CUDA graphs read it at this one address."""
        self.features: ImageFeatures | None = None
        self._deltas = weakref.WeakKeyDictionary[Request, np.ndarray]()
        self._encoded: dict[Request, ImageFeatures] = {}
        """The tower's output for the prompts that the last step read, which the next may go on."""
        if model.pre_process:
            last = model.vocab_size - 1
            embedding = model.embedding.word_embeddings
            embedding.register_forward_pre_hook(lambda _, ids: ids[0].clamp(max=last))

    def marked_prompt(self, request: Request) -> list[int]:
        """Starts each image with an id made from its pixels, which the prefix cache then knows.

        No real token has such an id, and a feature replaces its embedding.
        """
        prompt, images = list(request.prompt), request.images
        for image, (start, _) in zip(images, self._vision.spans(prompt, images), strict=True):
            digest = hashlib.sha256(image.rgb + image.width.to_bytes(4)).digest()
            prompt[start] = self._model.vocab_size + int.from_bytes(digest[:7])
        return prompt

    def prepare(self, spans: list[Span], size: int) -> None:
        """Describes a step of `size` tokens: those of `spans`, and then padding."""
        deltas, parts, encoded, offset = [], [], dict[Request, ImageFeatures](), 0
        for request, start, stop in spans:
            own = self._deltas_of(request) if request and request.images else self._text
            deltas.append(own.take(range(start, stop), 1, mode="clip"))
            if request and start < own.shape[1] - 1 and self._model.pre_process:
                found = encoded.get(request) or self._encoded.get(request) or self._encode(request)
                encoded[request] = found
                parts.append((offset, found.between(start, stop)))
            offset += stop - start
        self.deltas[:, :offset] = to_device(np.concatenate(deltas, 1), self._device)
        self.features, self._encoded = ImageFeatures.spread(parts, size) if parts else None, encoded

    def forget(self) -> None:
        """Drops the tower's output, which new weights would make stale."""
        self.features, self._encoded = None, {}

    def _deltas_of(self, request: Request) -> np.ndarray:
        if request not in self._deltas:
            self._deltas[request] = self._vision.mrope_deltas(request.prompt, request.images)
        return self._deltas[request]

    def _encode(self, request: Request) -> ImageFeatures:
        prompt = request.prompt
        images = self._vision.multimodal_inputs([(prompt, request.images, 0, len(prompt))])
        tokens = torch.tensor(prompt, device=self._device)
        return ImageFeatures.of(self._model.decoder.model, images, tokens)
