"""Writes weights as safetensors, in the layout that Transformers and vLLM load."""

import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from paceline.models.loading import InitialWeights
from paceline.models.naming import FileNaming
from paceline.models.quantization import without_quantization
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights

MAX_FILE_BYTES = 4 << 30

_KEPT_FILES = (
    "generation_config.json", "*processor_config.json", "tokenizer.model*", "*.model", "*.tiktoken",
    "vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "configuration_*.py", "modeling_*.py",
)  # fmt: skip
_FILES_WITH_A_TEMPLATE = ("chat_template.json", "tekken.json")


def host_copy(tensors: Weights) -> dict[str, Tensor]:
    return {name: _on_host(tensor) for name, tensor in tensors}


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def save_tensors(folder: Path, tensors: Weights, stem: str) -> dict[str, str]:
    """Writes tensors, holding one file's worth at a time. Returns the file of each tensor."""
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
    """Writes the index of sharded files, or nothing if one file has every tensor."""
    if set(file_of.values()) != {f"{stem}.safetensors"}:
        index = {"metadata": {}, "weight_map": file_of}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))


def save_model(folder: Path, spec: ModelSpec, weights: Weights) -> None:
    """Writes a whole model into the empty `folder`, holding one file's worth at a time.

    The initial model supplies every tensor that `weights` does not replace.
    """
    copies = ((name, _on_host(tensor)) for name, tensor in _with_initial(spec, weights))
    save_index(folder, save_tensors(folder, copies, "model"), "model")
    config = without_quantization(json.loads((spec.folder / "config.json").read_bytes()))
    dtype = str(spec.dtype).removeprefix("torch.")
    config = _with_dtype(config, dtype) | {"dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    spec.tokenizer.save_pretrained(folder)
    # Transformers would prefer these files' template to the one that the model was trained with.
    patterns = _KEPT_FILES + (() if spec.has_other_template else _FILES_WITH_A_TEMPLATE)
    patterns += ("*.py",) if spec.code_source else ()
    for path in [path for pattern in patterns for path in spec.folder.glob(pattern)]:
        shutil.copyfile(path, folder / path.name)


def _with_initial(spec: ModelSpec, weights: Weights) -> Weights:
    initial, replaced = InitialWeights(spec), set[str]()
    naming = FileNaming(spec, initial.names)

    def noted() -> Weights:
        for name, tensor in weights:
            replaced.add(name)
            yield name, tensor.detach().cpu()  # Splitting experts takes no memory on the GPU.

    yield from naming.translate(noted())
    for name, sources in naming.sources.items():
        if replaced.isdisjoint(sources):
            yield name, initial.read(name)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Returns the config with `dtype` in each part that names one, as loaders cast to that."""
    own = {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
    parts = {
        key: _with_dtype(part, dtype)
        for key, part in config.items()
        if key.endswith("_config") and isinstance(part, dict)
    }
    return config | own | parts
