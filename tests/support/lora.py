"""Adapters for tests, and peft as the reference for what they compute."""

import copy
import tempfile
from pathlib import Path

import peft
import torch

from paceline.config.schema import ModelConfig
from paceline.models.lora.peft_folder import write_adapters
from paceline.models.lora.targets import adapter_layout
from tests.support.models import configure


def layout_for(folder, **lora):
    config, spec = configure(folder, lora=lora)
    return adapter_layout(spec, config.lora)


def random_adapters(layout, seed):
    """They change a tiny model's logprobs by far more than any rounding."""
    generator = torch.Generator().manual_seed(seed)
    shapes = layout.shapes.items()
    return {name: 0.08 * torch.randn(shape, generator=generator) for name, shape in shapes}


def with_peft(model, layout, factors):
    """Returns a copy of the model, to which peft has added these adapters from their folder."""
    with tempfile.TemporaryDirectory() as folder:
        write_adapters(Path(folder), layout, factors, ModelConfig(name="tiny/model"))
        return peft.PeftModel.from_pretrained(
            copy.deepcopy(model), folder, is_trainable=True
        ).eval()


def peft_gradients(gradients):
    """Returns the gradients of a peft model's adapters, under a learner's names."""
    return {n.removeprefix("base_model.model."): t for n, t in gradients.items() if "lora_" in n}
