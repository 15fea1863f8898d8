"""Converts a request's images to what vLLM's engine core takes."""

import hashlib
from typing import Any

from vllm.multimodal import inputs

from paceline.models.vision import Vision
from rollout_svc.engines.base import Request


def mm_features(vision: Vision, request: Request, salt: str) -> list[Any]:
    """Returns a feature for each image. vLLM caches by identifier, so that holds the salt."""
    pixels, grids = vision.patches(request.images)
    fields = {
        "pixel_values": inputs.MultiModalFieldConfig.flat_from_sizes("image", grids.prod(1)),
        "image_grid_thw": inputs.MultiModalFieldConfig.batched("image", keep_on_cpu=True),
    }
    given = {"pixel_values": pixels, "image_grid_thw": grids}
    items = inputs.MultiModalKwargsItems.from_hf_inputs(given, fields)["image"]
    offsets = vision.image_offsets(request.prompt, request.images)
    return [
        inputs.MultiModalFeatureSpec(
            data=item,
            modality="image",
            identifier=f"{salt}-{image.width}-{hashlib.sha256(image.rgb).hexdigest()}",
            mm_position=inputs.PlaceholderRange(start, vision.num_image_tokens(image)),
        )
        for item, (start, image) in zip(items, offsets, strict=True)
    ]
