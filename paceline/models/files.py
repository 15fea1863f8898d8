"""Reads and writes weights as safetensors, in the layout that Transformers and vLLM load."""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import huggingface_hub
import safetensors
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.spec import ModelSpec

Read = Callable[[str], Tensor]


def tensor_reader(folder: Path, stem: str = "model") -> Read:
    """Reads one tensor at a time, by name, so the whole model is never in host memory."""
    index, names = folder / f"{stem}.safetensors.index.json", {f"{stem}.safetensors"}
    try:
        if index.exists():
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        files = [safetensors.safe_open(folder / name, "pt") for name in names]
    except (OSError, safetensors.SafetensorError) as error:
        raise PacelineError(f"cannot load the weights in {folder}: {error}") from None
    file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def read(name: str) -> Tensor:
        if name not in file_of:
            raise PacelineError(f"the weights in {folder} lack {name}")
        return file_of[name].get_tensor(name)

    return read


def host_copy(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors}


def save_tensors(folder: Path, tensors: dict[str, Tensor], stem: str = "model") -> None:
    pattern = stem + "{suffix}.safetensors"
    huggingface_hub.save_torch_state_dict(tensors, folder, filename_pattern=pattern)


def save_model(folder: Path, spec: ModelSpec, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Writes the weights, the config and the tokenizer into the empty `folder`."""
    save_tensors(folder, host_copy(weights))
    config = type(spec.config).from_dict(spec.config.to_dict() | {"dtype": spec.dtype})
    config.save_pretrained(folder)
    spec.tokenizer.save_pretrained(folder)
    if (generation := spec.folder / "generation_config.json").exists():
        shutil.copyfile(generation, folder / generation.name)
