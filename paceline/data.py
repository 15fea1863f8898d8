"""Reads prompts from a JSON Lines file."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError

Row = dict[str, Any]

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
MAX_ROW_BYTES = 16 << 20


def read_rows(path: Path, required: Collection[str] = ()) -> list[Row]:
    """Each row gets a `prompt`, and None for the columns that only other rows have."""
    rows = []
    for number, line in _lines(path):
        try:
            rows.append(_row(line, required))
        except (ValueError, RecursionError) as error:
            raise PacelineError(f"{path}:{number}: {error}") from None
    if not rows:
        raise PacelineError(f"{path} has no rows")
    columns = dict.fromkeys(name for row in rows for name in row)
    return [columns | row for row in rows]


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            lines = iter(lambda: file.readline(MAX_ROW_BYTES + 1), b"")
            yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None


def _row(line: bytes, required: Collection[str]) -> Row:
    if len(line) > MAX_ROW_BYTES:
        raise ValueError(f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB")
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg} at column {error.colno}") from None
    if not isinstance(row, dict):
        raise ValueError("expected a JSON object on each line")
    column = next((name for name in PROMPT_COLUMNS if row.get(name) is not None), None)
    if column is None:
        raise ValueError(f"no prompt: expected one of the fields {', '.join(PROMPT_COLUMNS)}")
    if not _is_prompt(row[column]):
        raise ValueError(f"{column} must be text or a list of role and content, and not empty")
    row = {"prompt": None, **row} | {"prompt": row[column]}
    for name in required:
        if row.get(name) is None:
            raise ValueError(f"the field {name!r} is missing, and the reward needs it")
    return row


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(m, dict) and "role" in m for m in value)
    return isinstance(value, str) and bool(value.strip())
