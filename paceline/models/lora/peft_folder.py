"""Reads and writes adapters as peft does."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from paceline.config.schema import ModelConfig
from paceline.errors import PacelineError, first_line
from paceline.models.lora.layout import A, AdapterLayout, B

_FILE = "adapter_model.safetensors"
_VARIANTS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
)
_CHANGES_THE_MODEL = "pissa", "olora", "corda", "loftq", "lora_ga"
"""Adapters that were initialised in these ways belong to other weights than the model's files."""


def write_adapters(
    folder: Path, layout: AdapterLayout, factors: Mapping[str, Tensor], base: ModelConfig
) -> None:
    import peft

    linears = [target for target in layout.targets if not target.experts]
    peft.LoraConfig(
        r=layout.rank,
        lora_alpha=layout.scale * layout.rank,
        target_modules=[target.layer for target in linears],
        target_parameters=[target.weight for target in layout.targets if target.experts] or None,
        fan_in_fan_out=any(target.is_transposed for target in linears),
        task_type="CAUSAL_LM",
        base_model_name_or_path=base.name,
        revision=base.revision,
        inference_mode=True,
    ).save_pretrained(str(folder))
    tensors = {key: _flat(name, factors[name].cpu()) for key, name in _names(layout).items()}
    safetensors.torch.save_file(tensors, folder / _FILE, {"format": "pt"})


def read_adapters(folder: Path, layout: AdapterLayout) -> dict[str, Tensor]:
    """Returns the factors that a folder has, in float32 and rescaled to the layout's scale."""
    rescale = saved_scale(folder, layout.rank) / layout.scale
    try:
        saved = safetensors.torch.load_file(folder / _FILE)
    except (OSError, safetensors.SafetensorError) as error:
        raise PacelineError(f"lora.start: cannot load {folder}: {first_line(error)}") from None
    names, shapes, factors = _names(layout), layout.shapes, {}
    for key, tensor in saved.items():
        name = names.get(key)
        if not name or tensor.shape != _flat(name, torch.empty(shapes[name], device="meta")).shape:
            raise PacelineError(f"lora.start: no adapter of this model and lora.targets fits {key}")
        factors[name] = _stacked(name, tensor.float(), shapes[name])
        factors[name] *= rescale if name.endswith(B) else 1
    return factors


def saved_scale(folder: Path, rank: int) -> float:
    """Returns the factor on a peft folder's adapters. Raises unless they are plain, of `rank`."""
    try:
        saved = json.loads((folder / "adapter_config.json").read_bytes())
        kind, found, alpha = saved["peft_type"], saved["r"], float(saved["lora_alpha"])
    except (OSError, ValueError, LookupError, TypeError):
        raise PacelineError(f"lora.start: {folder} has no adapter_config.json of LoRA") from None
    unusual = [key for key in _VARIANTS if saved.get(key)] + [kind] * (kind != "LORA")
    if str(start := saved.get("init_lora_weights")).startswith(_CHANGES_THE_MODEL):
        unusual.append(start)
    if unusual:
        raise PacelineError(f"lora.start: {folder} is not plain LoRA, as it uses {unusual[0]}")
    if found != rank:
        raise PacelineError(f"lora.start: {folder} has rank {found}, so set lora.rank={found}")
    return alpha / (rank**0.5 if saved.get("use_rslora") else rank)


def _names(layout: AdapterLayout) -> dict[str, str]:
    """Returns the name of each factor, by its key in peft's file."""
    names = {}
    for index, target in enumerate(layout.targets):
        module = target.weight.rpartition(".")[0]
        # peft wraps a module of experts once for each weight, with the first one innermost.
        later = layout.targets[index + 1 : index + 2] if target.experts else []
        module += ".base_layer" * sum(one.weight.startswith(f"{module}.") for one in later)
        for end in A, B:
            names[f"base_model.model.{module}{end.replace('.default', '')}"] = target.layer + end
    return names


def _flat(name: str, factor: Tensor) -> Tensor:
    """Returns a factor as a matrix. peft has the experts' A's one by one, and interleaves B's."""
    if factor.ndim == 3:
        factor = factor.flatten(0, 1) if name.endswith(A) else factor.permute(1, 2, 0).flatten(1)
    return factor.contiguous()


def _stacked(name: str, flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undoes `_flat`."""
    if len(shape) == 3 and name.endswith(B):
        return flat.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
    return flat.view(shape)
