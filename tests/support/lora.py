"""Adapters for tests, and peft as the reference for what they compute."""

import copy
import tempfile
from pathlib import Path

import peft
import safetensors.torch
import torch

from paceline.config.schema import ModelConfig
from paceline.models.lora.peft_folder import read_adapters, write_adapters
from paceline.models.lora.targets import adapter_layout
from tests.support.models import configure

BASE = ModelConfig(name="tiny/model")
WITH_EXPERTS = ["all-linear", "experts"]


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
        write_adapters(Path(folder), layout, factors, BASE)
        return peft.PeftModel.from_pretrained(
            copy.deepcopy(model), folder, is_trainable=True
        ).eval()


def peft_gradients(layout, gradients):
    """Returns the gradients of a peft model's adapters, under a learner's names."""
    with tempfile.TemporaryDirectory() as folder:
        write_adapters(Path(folder), layout, random_adapters(layout, 0), BASE)
        named = {n.replace(".default", ""): t for n, t in gradients.items() if "lora_" in n}
        safetensors.torch.save_file(named, Path(folder, "adapter_model.safetensors"))
        return read_adapters(Path(folder), layout)
