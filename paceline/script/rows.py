"""Writes the rows that were given to `paceline.train` into a file, for the trainer to read."""

import base64
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Mapping, Sized
from datetime import date
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import PIL.Image

from paceline.data.pictures import anchor_images
from paceline.errors import PacelineError, describe
from paceline.storage import writing


def names_files(data: Any, key: str) -> bool:
    """Returns whether the value of the setting `key` names files, as opposed to holding rows."""
    items = data if isinstance(data, list | tuple) else [data]
    if not (items and all(isinstance(item, str | os.PathLike) for item in items)):
        return False
    if items is data and any(" " in str(item) and not os.path.exists(item) for item in items):
        raise PacelineError(f'{key}: strings name files, so write a prompt as {{"prompt": text}}')
    return True


def save_rows(rows: Any, folder: Path, key: str) -> Path:
    """Returns the file. Its name has its digest, so it replaces no rows of an earlier call."""
    if isinstance(rows, Mapping) or not isinstance(rows, Sized):
        kind = type(rows).__name__
        raise PacelineError(f"{key}: expected a file, a Dataset or a list of rows, not a {kind}")
    if not len(rows):
        raise PacelineError(f"{key} has no rows")
    write, suffix = (_write_parquet, "parquet") if _is_table(rows) else (_write_jsonl, "jsonl")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with (partial := Path(scratch, suffix)).open("w+b") as file:
                try:
                    write(rows, file)
                except (TypeError, ValueError, RecursionError) as error:
                    raise PacelineError(f"{key}: cannot save a row: {describe(error)}") from None
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
            return partial.rename(folder / f"{key.removeprefix('data.')}-{digest}.{suffix}")


def _is_table(rows: Any) -> bool:
    """A Dataset with `set_transform` is none, as its rows differ from those that it stores."""
    layout = getattr(rows, "format", None)
    is_transformed = isinstance(layout, dict) and layout["type"] == "custom"
    return hasattr(rows, "to_parquet") and not is_transformed


def _write_parquet(rows: Any, file: IO[bytes]) -> None:
    rows.to_parquet(file)


def _write_jsonl(rows: Any, file: IO[bytes]) -> None:
    for row in rows:
        copy = json.loads(json.dumps(row, default=_as_json))
        anchor_images(copy, os.getcwd())
        file.write(json.dumps(copy).encode() + b"\n")


def _as_json(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image):
        lossless = value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value
        lossless.save(png := io.BytesIO(), "PNG", exif=value.getexif())
        value = png.getvalue()
    if isinstance(value, bytes):
        return f"data:image;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike | date | Decimal | Fraction):
        return str(value)
    if hasattr(value, "tolist"):  # An array or a scalar of NumPy or torch.
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON")
