"""Checks every row once, and keeps it on disk until it is drawn."""

import array
import hashlib
import itertools
import json
import marshal
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from paceline.config import schema
from paceline.data.columns import Columns, Row
from paceline.data.json_rows import MAX_DEPTH, TOO_DEEP
from paceline.data.pictures import anchor_images
from paceline.data.sources import expand, records
from paceline.data.text import MAX_ROW_BYTES, OVER_LIMIT
from paceline.errors import PacelineError

__all__ = ["Row", "Rows", "each_row", "read_rows"]

_SCALARS = (str, int, float, bool, type(None))


class Rows(Sequence[Row]):
    """Memory grows by eight bytes a row. The rest lies in a temporary file with no name."""

    def __init__(self, name: str, rows: Iterable[Row]) -> None:
        self.name, self.has_chats = name, False
        self._ends, prompts = array.array("q", [0]), hashlib.sha256()
        self._columns: Row = {}
        try:
            self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
            for row in rows:
                self._ends.append(self._ends[-1] + self._file.write(marshal.dumps(row)))
                if not row.keys() <= self._columns.keys():
                    self._columns |= dict.fromkeys(row)
                is_chat = not isinstance(prompt := row["prompt"], str)
                self.has_chats |= is_chat
                prompts.update((_chat_text(prompt) if is_chat else prompt).encode() + b"\0")
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise PacelineError(f"cannot keep the rows in {folder}: {error.strerror}") from None
        self.digest = prompts.hexdigest()
        """Of the prompts, in their order."""

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        """A row has None for the columns that only other rows have."""
        start, end = self._ends[index], self._ends[index + 1]
        return self._columns | marshal.loads(os.pread(self._file.fileno(), end - start, start))


def each_row(
    sources: schema.Sources,
    settings: schema.Data,
    required: Collection[str] = (),
    split: str = "train",
) -> Iterator[Row]:
    """`required` are the columns that the reward needs. `split` is for a hub source without one."""
    columns = Columns(settings, required)
    for source in (file for pattern in schema.listed(sources) for file in expand(pattern)):
        number, folder = 0, os.path.dirname(os.path.abspath(source))
        for number, record in records(source, columns, settings.encoding, split):
            try:
                anchor_images(record, folder)
                yield columns.row(plain(record))
            except ValueError as error:
                raise PacelineError(f"{source}:{number}: {error}") from None
        if not number:
            raise PacelineError(f"{source} has no rows")


def read_rows(sources: schema.Sources, *arguments: Any, limit: int | None = None) -> Rows:
    """Takes the arguments of `each_row`."""
    rows = itertools.islice(each_row(sources, *arguments), limit)
    return Rows(", ".join(schema.listed(sources)), rows)


def plain(record: Any) -> Any:
    """Within the limits, and of JSON's types alone, which is how a row reaches the reward."""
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


def _chat_text(chat: list[Row]) -> str:
    return "".join(f"{message['role']}\0{message.get('content')}\0" for message in chat)
