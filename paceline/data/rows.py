"""Checks every row once, and keeps it on disk until it is drawn."""

import array
import hashlib
import itertools
import marshal
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from paceline.config.data import DataConfig, Sources, listed
from paceline.data.chats import without_padded_parts
from paceline.data.columns import Columns, Row, Sparse
from paceline.data.limits import plain
from paceline.data.pictures import anchor_images
from paceline.data.sources import expand, records
from paceline.errors import PacelineError


class Rows(Sequence[Row]):
    """Keeps rows in an unnamed temporary file, so memory grows by only eight bytes a row."""

    def __init__(self, name: str, rows: Iterable[Row]) -> None:
        self.name, self.has_chats = name, False
        self._ends, prompts = array.array("q", [0]), hashlib.sha256()
        self._columns: Row = {}
        try:
            self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
            for row in rows:
                written = self._file.write(marshal.dumps(without_padded_parts(row)))
                self._ends.append(self._ends[-1] + written)
                if not row.keys() <= self._columns.keys():
                    self._columns |= dict.fromkeys(row)
                prompt = row["prompt"]
                is_chat = not isinstance(prompt, str)
                self.has_chats |= is_chat
                prompts.update((_chat_text(prompt) if is_chat else prompt).encode() + b"\0")
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise PacelineError(f"cannot keep the rows in {folder}: {error.strerror}") from None
        self.digest = prompts.hexdigest()
        """Checkpoints store this digest of the prompts, in order and with their padding."""

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        """Returns a row, with None for the columns that only other rows have."""
        start, end = self._ends[index], self._ends[index + 1]
        return self._columns | marshal.loads(os.pread(self._file.fileno(), end - start, start))


def each_row(sources: Sources | None, settings: DataConfig) -> Iterator[Row]:
    """Yields the rows that `read_rows` would hold, without keeping them."""
    if not sources:
        raise PacelineError("data.train is required")
    return map(without_padded_parts, _checked_rows(sources, settings, (), "train"))


def read_rows(
    sources: Sources,
    settings: DataConfig,
    required: Collection[str] = (),
    split: str = "train",
    limit: int | None = None,
) -> Rows:
    """Reads rows that have the `required` columns. `split` is for a hub source that names none."""
    rows = itertools.islice(_checked_rows(sources, settings, required, split), limit)
    return Rows(", ".join(listed(sources)), rows)


def _checked_rows(
    sources: Sources, settings: DataConfig, required: Collection[str], split: str
) -> Iterator[Row]:
    columns = Columns(settings, required)
    for source in (file for pattern in listed(sources) for file in expand(pattern)):
        number, folder = 0, os.path.dirname(os.path.abspath(source))
        unmet = [name for name in required if isinstance(name, Sparse)]
        for number, record in records(source, columns, settings.encoding, split):
            try:
                anchor_images(record, folder)
                row = columns.row(plain(record), in_file=True)
            except ValueError as error:
                raise PacelineError(f"{source}:{number}: {error}") from None
            unmet = [name for name in unmet if row.get(name) is None]
            yield row
        if not number:
            raise PacelineError(f"{source} has no rows")
        if unmet:
            cause = f"the field {unmet[0]!r} is missing, and the reward needs it"
            raise PacelineError(f"{source}:1: {cause}. No later row has it either")


def _chat_text(chat: list[Row]) -> str:
    return "".join(f"{message['role']}\0{message.get('content')}\0" for message in chat)
