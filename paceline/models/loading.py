"""Reads tensors from a model's files, under the names that they have there."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
        self._spec, self._stored = spec, TensorFiles(spec.folder)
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


class TensorFiles:
    """Reads the tensors in a folder's files, whole or sharded, exactly as they are stored.

    Safetensors are mapped, so only the parts that are used are ever read.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._readers: dict[str, Callable[[str], Tensor]] = {}
        has_safetensors = any(folder.glob("model*.safetensors"))
        try:
            if not has_safetensors and any(folder.glob("pytorch_model*.bin")):  # An older model.
                for path in _shards(folder / "pytorch_model.bin"):
                    tensors = load_state_dict(str(path))
                    self._readers |= dict.fromkeys(tensors, tensors.__getitem__)
            else:
                for path in _shards(folder / "model.safetensors"):
                    file = safetensors.safe_open(path, "pt")
                    self._readers |= dict.fromkeys(file.keys(), file.get_tensor)
        except Exception as error:
            cause = first_line(error)
            raise PacelineError(f"cannot load the weights in {folder}: {cause}") from None
        self.names = set(self._readers)

    def read(self, name: str) -> Tensor:
        if name not in self.names:
            raise PacelineError(f"the weights in {self._folder} lack {name}")
        return self._readers[name](name)


def _shards(whole: Path) -> set[Path]:
    """Returns the files that stand for `whole`. Transformers, too, prefers it to an index."""
    index = whole.with_name(f"{whole.name}.index.json")
    if whole.exists() or not index.exists():
        return {whole}
    return {whole.parent / name for name in json.loads(index.read_bytes())["weight_map"].values()}


def weights_fingerprint(folder: Path) -> str:
    """Returns a digest of each tensor's name and bytes, however they are split into files."""
    stored = TensorFiles(folder)

    def checksum(name: str) -> tuple[str, int]:
        return name, zlib.crc32(stored.read(name).flatten().view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(4) as pool:
        checksums = list(pool.map(checksum, sorted(stored.names)))
    return hashlib.sha256(repr(checksums).encode()).hexdigest()
