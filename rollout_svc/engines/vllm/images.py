"""Converts a request's images to what vLLM's engine core takes."""

import hashlib
from typing import Any

import torch
from vllm.multimodal import MULTIMODAL_REGISTRY, inputs

from paceline.errors import PacelineError
from paceline.images import Image
from paceline.models.vision import Vision
from paceline.models.vision.processor import as_pil
from rollout_svc.engines.base import Request


class ImageFeatures:
    """Has vLLM arrange, for its own model, the pixel values that the learner's processor makes."""

    def __init__(self, vision: Vision, config: Any) -> None:
        model_config, is_on_gpu = config.model_config, config.device_config.device_type == "cuda"
        if vision.bidirectional_layers and not (model_config.is_mm_prefix_lm and is_on_gpu):
            raise PacelineError("it would attend to an image in one direction only")
        self._vision = vision
        self._processor: Any = MULTIMODAL_REGISTRY.create_processor(model_config)
        self._processor.info.get_hf_processor = lambda **_: vision.processor.stock
        # vLLM 0.35 would ask the processor's part for video, which ours lacks, for its options.
        self._processor.info.get_supported_mm_processor_kwargs = dict
        self._prompt = self._processor.dummy_inputs.get_dummy_text({"image": 1})
        self._item(vision.blank)  # What cannot work fails now, and not in a request.

    def of(self, request: Request, salt: str) -> list[Any]:
        """Returns a feature for each image. vLLM caches by identifier, so that holds the salt."""
        features, spans = [], self._vision.spans(request.prompt, request.images)
        for image, (start, stop) in zip(request.images, spans, strict=True):
            is_embed = torch.tensor(request.prompt[start:stop]) == self._vision.token
            features.append(
                inputs.MultiModalFeatureSpec(
                    data=self._item(image),
                    modality="image",
                    identifier=f"{salt}-{image.width}-{hashlib.sha256(image.rgb).hexdigest()}",
                    mm_position=inputs.PlaceholderRange(
                        start, stop - start, None if is_embed.all() else is_embed
                    ),
                )
            )
        return features

    def _item(self, image: Image) -> Any:
        items = self._processor.info.parse_mm_data({"image": [as_pil(image)]})
        found = self._processor(self._prompt, items)
        count = found["mm_placeholders"]["image"][0].get_num_embeds()
        if count != (expected := self._vision.num_image_tokens(image)):
            raise PacelineError(f"vLLM gives an image {count} tokens, and Transformers {expected}")
        return found["mm_kwargs"]["image"][0]
