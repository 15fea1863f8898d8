"""Reads safetensors files, whole or sharded."""

import json
from pathlib import Path

import safetensors
from torch import Tensor

from paceline.errors import PacelineError


class TensorFiles:
    """Maps the files, so only the parts of a tensor that are used are ever read."""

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
