"""Bounds how large and how deep a row may be."""

import json
from typing import Any

MAX_ROW_BYTES = 16 << 20
MAX_DEPTH = 32
OVER_LIMIT = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels"

_SCALARS = (str, int, float, bool, type(None))


def plain(record: Any) -> Any:
    """Checks a record's limits, and returns it in JSON's types, as a reward will get it."""
    size, level, is_json = 0, [record], True
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is str:
                size += len(value) if value.isascii() else _utf8_size(value)
            elif kind is dict or kind is list:
                below += value.values() if kind is dict else value
                size += 2 * len(value)
            elif kind not in _SCALARS:  # Dates, decimals and bytes, from Parquet.
                is_json, size = False, size + len(str(value))
        if size > MAX_ROW_BYTES:
            raise ValueError(OVER_LIMIT)
        if not (level := below):
            return record if is_json else json.loads(json.dumps(record, default=str))
    raise ValueError(TOO_DEEP)


def _utf8_size(text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} is half of a character") from None
