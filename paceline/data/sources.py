"""Reads the records of the files, hub data sets and generators that `data.train` names."""

import contextlib
import glob
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.config.data import HUB_PREFIX
from paceline.config.rewards import GYM_PREFIX
from paceline.data.columns import Columns
from paceline.data.gym import read_gym
from paceline.data.json_rows import read_json
from paceline.data.tables import read_table
from paceline.data.text import open_bytes, read_text
from paceline.errors import LineError, PacelineError, first_line

Records = Iterator[tuple[int, Any]]

_BATCH_ROWS = 256  # Rows may hold images.
_HUB_SOURCE = re.compile(r"(.*?)(?::([\w.-]+))?(?:@([^/@]+))?", re.S)  # "openai/gsm8k:main@test"
_UNSUPPORTED = {b"PK\x03\x04": "a zip or Excel file", b"\xd0\xcf\x11\xe0": "an Excel file"}


def expand(source: str) -> list[str]:
    """Returns the files that a pattern matches, in order."""
    is_no_file = source.startswith((HUB_PREFIX, GYM_PREFIX))
    if is_no_file or Path(source).exists() or glob.escape(source) == source:
        return [source]
    return sorted(glob.glob(source)) or [source]


def records(source: str, columns: Columns, encoding: str | None, split: str) -> Records:
    """Yields each record with its number from 1: its line in text, and its row otherwise."""
    if source.startswith(HUB_PREFIX):
        yield from enumerate(_read_hub(source, split), 1)
        return
    if source.startswith(GYM_PREFIX):
        yield from enumerate(read_gym(source, split), 1)
        return
    try:
        yield from _read_file(Path(source), columns, encoding)
    except LineError as error:
        raise PacelineError(f"{source}:{error.line}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        if isinstance(error, IsADirectoryError):
            cause = f"it is a folder: name its files with a pattern, or write {HUB_PREFIX}{source}"
        elif isinstance(error, FileNotFoundError) and not Path(source).suffix:
            cause += f". A data set on the Hub is written {HUB_PREFIX}owner/name"
        raise PacelineError(f"cannot read {source}: {cause}") from None


def _read_file(path: Path, columns: Columns, encoding: str | None) -> Records:
    if path.exists() and not path.is_file() and not path.is_dir():
        raise OSError("it is not a regular file")
    with open_bytes(path) as raw:
        magic = raw.read(4)
    if magic in _UNSUPPORTED:
        raise OSError(f"it is {_UNSUPPORTED[magic]}: save it as CSV, JSONL or Parquet")
    if magic == b"PAR1":
        yield from enumerate(_read_parquet(path), 1)
        return
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    blocks = read_text(path, encoding)
    first = next(blocks, "")
    blocks = itertools.chain([first], blocks)
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    if not is_json and suffix not in (".csv", ".tsv"):
        is_json = first.lstrip().startswith(("{", "["))
    usual = "\t" if suffix == ".tsv" else ","
    yield from read_json(blocks) if is_json else read_table(blocks, columns, usual)


def _read_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with open_bytes(path) as raw:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                yield from _arrow_records(batch)
    except pyarrow.ArrowException as error:
        raise OSError(first_line(error)) from None


def _read_hub(source: str, split: str) -> Iterator[Any]:
    import datasets

    datasets.disable_progress_bars()
    parts = _HUB_SOURCE.fullmatch(source.removeprefix(HUB_PREFIX))
    assert parts
    name, subset, split = parts[1], parts[2], parts[3] or split
    try:
        if any(Path(name, file).exists() for file in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            data = saved[split] if isinstance(saved, datasets.DatasetDict) else saved
        else:
            data = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        raise PacelineError(f"cannot load {source} (split {split}): {first_line(error)}") from None
    for batch in data.with_format("arrow").iter(_BATCH_ROWS):
        yield from _arrow_records(batch)


def _arrow_records(batch: Any) -> Iterator[dict[str, Any]]:
    """Yields the rows of a table or a record batch, with the values that were saved."""
    types = {field.name: field.type for field in batch.schema}
    for record in batch.to_pylist():
        yield {name: _restored(value, types[name]) for name, value in record.items()}


def _restored(value: Any, arrow_type: Any, keeps_nulls: bool = False) -> Any:
    """Returns a value with its JSON decoded, and without the keys that only other rows have."""
    import pyarrow

    if value is None:
        return None
    if getattr(arrow_type, "extension_name", "") == "arrow.json":
        # `datasets` stores a field of mixed types so. It leaves texts such as 007 without quotes.
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    elif isinstance(arrow_type, pyarrow.StructType):
        # A message's parts keep their padding until `Rows` has taken its digest.
        padded_key = "content" if "role" in value else None
        return {
            key: _restored(item, arrow_type[key].type, keeps_nulls or key == padded_key)
            for key, item in value.items()
            if keeps_nulls or item is not None
        }
    elif isinstance(arrow_type, pyarrow.MapType):
        return {str(key): _restored(item, arrow_type.item_type) for key, item in value}
    elif isinstance(value, list) and not isinstance(arrow_type, pyarrow.BaseExtensionType):
        return [_restored(item, arrow_type.value_type, keeps_nulls) for item in value]
    return value
