"""Shows images to any image-text model, through its own processor and its own forward pass."""

from paceline.models.vision.inputs import MultiModalInputs
from paceline.models.vision.prompts import Vision

__all__ = ["MultiModalInputs", "Vision"]
