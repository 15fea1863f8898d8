"""Runs the part of an image-text model that comes before its language model."""

import copy
from typing import Any

import numpy as np
import torch
import transformers

from paceline.models.vision.processor import Processed


class _Reached(Exception):
    """Ends a forward pass at the language model, and carries that call's arguments."""


def decoder_inputs(model: Any, **inputs: Any) -> dict[str, Any]:
    """Returns what the model would hand to its language model, which is not run."""

    def stop(_: Any, __: Any, arguments: dict[str, Any]) -> None:
        raise _Reached(arguments)

    try:
        with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
            model(**inputs, use_cache=False)
    except _Reached as reached:
        return reached.args[0]
    raise ValueError("it never calls a language model")


class Skeleton:
    """A model without weights, whose own code still tells a prompt's positions and masks."""

    def __init__(self, config: Any) -> None:
        with torch.device("meta"):
            self._model = transformers.AutoModelForImageTextToText.from_config(
                copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager"
            ).eval()
        # Masks are made on the embeddings' device. These are on the CPU, and take no memory.
        embedding, zero = self._model.get_input_embeddings(), torch.zeros(())
        embedding.weight = torch.nn.Parameter(zero.expand(embedding.weight.shape), False)
        embedding.forward = lambda ids: zero.expand(*ids.shape, embedding.embedding_dim)

    def positions(self, prompt: Processed) -> np.ndarray:
        """Returns the rotary positions, as [axes, tokens]."""
        found, length = self._run(prompt).get("position_ids"), len(prompt.tokens)
        return np.arange(length)[None] if found is None else found.reshape(-1, length).numpy()

    def sees_ahead(self, prompt: Processed) -> dict[str, np.ndarray]:
        """Returns, for each type of layer, which later tokens each token sees."""
        found = self._run(prompt).get("attention_mask")
        masks: dict[str, Any] = found if isinstance(found, dict) else {"all": found}
        masks = {kind: mask for kind, mask in masks.items() if getattr(mask, "ndim", 0) == 4}
        return {kind: np.triu(mask[0, 0].numpy() == 0, 1) for kind, mask in masks.items()}

    def _run(self, prompt: Processed) -> dict[str, Any]:
        by_token = prompt.token_types | {"input_ids": prompt.tokens}
        inputs = {name: torch.tensor([values]) for name, values in by_token.items()}
        return decoder_inputs(self._model, **inputs, **prompt.geometry)


def idle_parameters(model: Any, sees_images: bool) -> set[str]:
    """Returns the names of the weights that a run never uses, such as a tower without images."""
    if not hasattr(model.config, "vision_config") or model.get_decoder() is model.base_model:
        return set()
    parts = model.get_decoder(), model.get_output_embeddings()
    for_text = {id(parameter) for part in parts for parameter in part.parameters()}
    return {
        name
        for name, parameter in model.named_parameters()
        if id(parameter) not in for_text and (not sees_images or "audio" in name)
    }
