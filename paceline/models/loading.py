"""Reads tensors from a model's or a checkpoint's files, under the names that they have there."""

import json
from collections.abc import Iterator
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from paceline.errors import PacelineError, first_line
from paceline.models.quantization import SCALE_SUFFIX
from paceline.models.spec import ModelSpec

_FOR_QUANTIZED_KERNELS = (SCALE_SUFFIX, "activation_scale", "input_scale")


class InitialWeights:
    """Reads the tensors of the model that a run starts from, dequantised, one at a time."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._stored = spec, stored_tensors(spec.folder)
        self.names = list(self._names())
        self.is_quantized = set(self.names) != self._stored.names

    def read(self, name: str) -> Tensor:
        stored = self._stored
        if name + SCALE_SUFFIX in stored.names:
            return self._from_fp8(name).to(self._spec.dtype)
        if self._is_mxfp4(name):
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            blocks, scales = stored.read(f"{name}_blocks"), stored.read(f"{name}_scales")
            return convert_moe_packed_tensors(blocks, scales, dtype=self._spec.dtype).cpu()
        return stored.read(name)

    def _names(self) -> Iterator[str]:
        has_fp8 = any(name.endswith(SCALE_SUFFIX) for name in self._stored.names)
        for name in sorted(self._stored.names):
            packed, _, part = name.rpartition("_")
            if part in ("blocks", "scales") and self._is_mxfp4(packed):
                if part == "blocks":
                    yield packed
            elif not (has_fp8 and name.endswith(_FOR_QUANTIZED_KERNELS)):
                yield name

    def _is_mxfp4(self, name: str) -> bool:
        return {f"{name}_blocks", f"{name}_scales"} <= self._stored.names

    def _from_fp8(self, name: str) -> Tensor:
        # Transformers infers the block size from the scales' shape, and so misplaces them
        # wherever the last block is partial.
        values, scales = self._stored.read(name).float(), self._stored.read(name + SCALE_SUFFIX)
        is_exponent = scales.dtype == torch.uint8
        scales = torch.atleast_2d((scales.float() - 127).exp2() if is_exponent else scales.float())
        blocks = self._spec.quantization.get("weight_block_size") or (128, 128)
        for axis, block in zip((-2, -1), blocks, strict=True):
            size, count = values.shape[axis], scales.shape[axis]
            if count == -(-size // block):
                scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
            elif count not in (1, size):
                raise PacelineError(f"the scales of {name} do not fit blocks of {tuple(blocks)}")
        return values.mul_(scales)


def stored_tensors(folder: Path) -> "TensorFiles | _Pickles":
    """Returns a reader of a model's tensors, exactly as its files hold them."""
    is_pickled = any(folder.glob("pytorch_model*.bin")) and not any(
        folder.glob("model*.safetensors")
    )
    return _Pickles(folder) if is_pickled else TensorFiles(folder)


class TensorFiles:
    """Maps safetensors files, whole or sharded, so only the parts that are used are ever read."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        whole, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        paths = {whole}
        try:
            if index.exists() and not whole.exists():  # Transformers, too, prefers the one file.
                shards = json.loads(index.read_bytes())["weight_map"].values()
                paths = {folder / name for name in shards}
            files = [safetensors.safe_open(path, "pt") for path in paths]
        except (OSError, safetensors.SafetensorError) as error:
            raise PacelineError(f"cannot load the weights in {folder}: {error}") from None
        self._folder = folder
        self._file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self.names = set(self._file_of)

    def read(self, name: str) -> Tensor:
        if name not in self.names:
            raise PacelineError(f"the weights in {self._folder} lack {name}")
        return self._file_of[name].get_tensor(name)


class _Pickles:
    """Reads the `pytorch_model.bin` files of older models, as `TensorFiles` reads safetensors."""

    def __init__(self, folder: Path) -> None:
        index, files = folder / "pytorch_model.bin.index.json", {"pytorch_model.bin"}
        try:
            if index.exists():
                files = set(json.loads(index.read_bytes())["weight_map"].values())
            parts = [load_state_dict(str(folder / file)) for file in files]
        except Exception as error:
            raise PacelineError(
                f"cannot load the weights in {folder}: {first_line(error)}"
            ) from None
        tensors = {k: v for part in parts for k, v in part.items()}
        self.names, self.read = set(tensors), tensors.__getitem__
