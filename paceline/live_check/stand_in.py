"""Writes the stand-in: a model of the real one's family and depth, but narrow and random.

Unlike the probe's miniature, it keeps every size on which a GPU's kernels depend, and the run's
parallel sizes divide it.
"""

import copy
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from paceline.config import Config
from paceline.models import miniature
from paceline.models.architecture import build_model, is_image_text
from paceline.models.dims import ModelDims
from paceline.models.hub import model_folder
from paceline.models.spec import ModelSpec, read_config

_VOCABULARY = 256
_PARAMETERS_ON_GPUS = 400_000_000
"""With about this many, a refit and a checkpoint last long enough to be timed."""


def write_stand_in(real: Config, folder: Path, on_gpus: bool) -> ModelDims:
    """Fetches none of the real model's weights. Returns the stand-in's sizes."""
    source = model_folder(real.model, with_weights=False)
    config = _config(read_config(source, real.model), real, _PARAMETERS_ON_GPUS * on_gpus)
    tokenizer = _tokenizer(config.get_text_config().vocab_size)
    spec = ModelSpec(source, config, tokenizer, torch.bfloat16, 0)
    if is_image_text(config):  # Like the real one's, its files hold a vision tower too.
        spec = replace(spec, vision=object())  # type: ignore[arg-type]
    model = build_model(spec, config, torch.device("cpu"), spec.dtype, "eager")
    _randomize(model)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    spec.tokenizer.save_pretrained(folder)
    for pattern in "*processor_config.json", *["*.py"] * real.model.trust_remote_code:
        for path in source.glob(pattern):
            shutil.copyfile(path, folder / path.name)
    return ModelDims.of(json.loads((folder / "config.json").read_bytes()))


def _config(original: Any, real: Config, parameters: int) -> Any:
    """Returns the widest config with at most this many parameters, or else the narrowest."""
    tensor = math.lcm(real.trainer.tensor_parallel, real.rollout.tensor_parallel)
    experts = math.lcm(16, real.trainer.expert_parallel, real.rollout.expert_parallel)
    kv_heads = math.lcm(2, tensor)
    heads = 2 * kv_heads if kv_heads <= 4 else kv_heads  # Grouped queries, unless too wide.

    def with_mlp(width: int) -> Any:
        config = copy.deepcopy(original)
        limits = miniature.limits(_VOCABULARY, width, experts) | {"n_groups$": kv_heads}
        parts = miniature.limit(config, limits)
        miniature.narrow(text := config.get_text_config(), heads, kv_heads)
        if any(map(vars(text).get, ("head_dim", "kv_lora_rank"))):  # Then the width is free.
            text.hidden_size += -text.hidden_size % math.lcm(128, heads)  # GPT-OSS would get 180.
        for tower in (part for part in parts if part is not text and part is not config):
            for key in vars(tower).keys() & {"depth", "num_hidden_layers", "out_hidden_size"}:
                setattr(tower, key, text.hidden_size if key == "out_hidden_size" else 1)
        return config

    config = with_mlp(32 * tensor)
    for doublings in range(1, 8):
        wider = with_mlp(32 * tensor << doublings)
        if ModelDims.of(wider.to_dict()).parameters > parameters:
            break
        config = wider
    return config


@torch.no_grad()
def _randomize(model: Any) -> None:
    """Gives each tensor values of its own, so that a refit that swaps two of them is noticed."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.copy_(miniature.random_tensor(parameter.shape, generator))
    if hasattr(embedding := model.get_input_embeddings(), "embed_scale"):
        embedding.weight *= 0.3  # Or its tied head would only ever repeat the last token.


def _tokenizer(size: int) -> Any:
    """Returns a tokenizer of single bytes. Its last id ends a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[: size - 1]
    ids = {token: index for index, token in enumerate([*alphabet, "<|endoftext|>"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")
