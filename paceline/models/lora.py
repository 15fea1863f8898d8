"""LoRA through peft. Engines get the adapters merged in, so none of them knows of LoRA."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from paceline.config.schema import LoraConfig
from paceline.models.hf import named_weights


class Adapters:
    def __init__(self, model: Any, settings: LoraConfig, layers: list[str]) -> None:
        """Puts adapters into the named layers of `model`, and freezes the rest of it."""
        import peft

        assert settings.rank
        self._weights = list(named_weights(model))  # peft renames them.
        self._layers = {name: model.get_submodule(name) for name in layers}
        config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
            target_modules=list(self._layers),
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in self._layers.values()),
            task_type="CAUSAL_LM",
        )
        self._model, self._peft = model, peft.get_peft_model(model, config).eval()

    def disabled(self) -> contextlib.AbstractContextManager[None]:
        return self._peft.disable_adapter()

    @torch.no_grad()
    def merged_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Under the plain model's names. The frozen weights stay as they are."""
        for name, tensor in self._weights:
            layer, _, kind = name.rpartition(".")
            if layer in self._layers and kind == "weight":
                delta = self._model.get_submodule(layer).get_delta_weight("default")
                yield name, (tensor.float() + delta).to(tensor.dtype)
            else:
                yield name, tensor.detach()

    def save(self, folder: Path, base_model: str) -> None:
        self._peft.peft_config["default"].base_model_name_or_path = base_model
        self._peft.save_pretrained(str(folder), save_embedding_layers=False)
