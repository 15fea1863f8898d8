"""Recognises a model's weights wherever they lie, and however they are split into files."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers


def weights_fingerprint(folder: Path) -> str:
    """Returns a digest of the name and the bytes of every tensor in a model's folder."""
    files = [*folder.glob("model*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    with ThreadPoolExecutor(4) as pool:
        checksums = sorted(pair for pairs in pool.map(_checksums, files) for pair in pairs)
    return hashlib.sha256(repr(checksums).encode()).hexdigest()


def _checksums(file: Path) -> list[tuple[str, int]]:
    tensors = transformers.modeling_utils.load_state_dict(str(file))
    return [
        (name, zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data))
        for name, tensor in tensors.items()
    ]
