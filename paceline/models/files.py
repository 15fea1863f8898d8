"""Reads and writes weights as safetensors, in the layout that Transformers and vLLM load."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.experts import unfused
from paceline.models.spec import ModelSpec

Read = Callable[[str], Tensor]

MAX_FILE_BYTES = 4 << 30


def tensor_reader(folder: Path, stem: str = "model") -> Read:
    """Maps the files, so only the parts of a tensor that are used are ever read."""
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
    return {name: _on_host(tensor) for name, tensor in tensors}


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def save_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]], stem: str) -> dict[str, str]:
    """Holds one file's worth at a time. Returns the file of each tensor."""
    file_of: dict[str, str] = {}
    batch: dict[str, Tensor] = {}

    def flush(name: str) -> None:
        safetensors.torch.save_file(batch, folder / name, {"format": "pt"})
        file_of.update(dict.fromkeys(batch, name))
        batch.clear()

    size, numbered = 0, (f"{stem}-{n:05}.safetensors" for n in itertools.count(1))
    for name, tensor in tensors:
        if size > MAX_FILE_BYTES:
            flush(next(numbered))
            size = 0
        batch[name], size = tensor, size + tensor.nbytes
    flush(next(numbered) if file_of else f"{stem}.safetensors")
    return file_of


def save_index(folder: Path, file_of: dict[str, str], stem: str) -> None:
    """Writes nothing if one file has it all."""
    if set(file_of.values()) != {f"{stem}.safetensors"}:
        index = {"metadata": {}, "weight_map": file_of}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))


def save_model(folder: Path, spec: ModelSpec, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Writes the weights, the config and the tokenizer into the empty `folder`."""
    copies = ((name, _on_host(tensor)) for name, tensor in unfused(spec.config, weights))
    save_index(folder, save_tensors(folder, copies, "model"), "model")
    config = type(spec.config).from_dict(spec.config.to_dict() | {"dtype": spec.dtype})
    config.save_pretrained(folder)
    spec.save_preprocessors(folder)
    if (generation := spec.folder / "generation_config.json").exists():
        shutil.copyfile(generation, folder / generation.name)
