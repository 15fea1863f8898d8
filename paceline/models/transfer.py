"""Carries a model's small files to another process. The model's own code is never among them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from paceline.config.schema import ModelConfig
from paceline.errors import PacelineError, first_line
from paceline.models.hub import model_file

_CODE_DIGESTS = "code_digests.json"


def read_files(folder: Path) -> dict[str, bytes]:
    """Returns a folder's files by name, with a list of digests in place of its Python files."""
    files = {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file()}
    code = {name: _digest(files.pop(name)) for name in list(files) if name.endswith(".py")}
    return files | ({_CODE_DIGESTS: json.dumps(code).encode()} if code else {})


def write_files(folder: Path, files: Mapping[str, bytes], model: ModelConfig) -> None:
    """Writes what `read_files` gave, and takes any code from this machine's disk or the Hub."""
    code = json.loads(files.get(_CODE_DIGESTS, b"{}")) if model.trust_remote_code else {}
    for name in *files, *code:
        if Path(name).name != name or (name in files and name.endswith(".py")):
            raise PacelineError(f"the trainer sent a file with the unsafe name {name!r}")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    for name, digest in code.items():
        try:
            content = model_file(model, name).read_bytes()
        except Exception as error:
            raise PacelineError(
                f"model.trust_remote_code: this machine cannot read {name} of {model.name}, and "
                f"code is never sent to it ({first_line(error)})"
            ) from None
        if _digest(content) != digest:
            raise PacelineError(f"{name} of {model.name} is not the same here as on the trainer")
        (folder / name).write_bytes(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
