"""Recognises a model's weights wherever they lie, and however they are split into files."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from paceline.models.loading import stored_tensors


def weights_fingerprint(folder: Path) -> str:
    """Returns a digest of the name and the bytes of every tensor in a model's folder."""
    stored = stored_tensors(folder)

    def checksum(name: str) -> tuple[str, int]:
        return name, zlib.crc32(stored.read(name).flatten().view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(4) as pool:
        checksums = list(pool.map(checksum, sorted(stored.names)))
    return hashlib.sha256(repr(checksums).encode()).hexdigest()
