"""Checks the prompts that are submitted to a live run, and keeps them in submitted.jsonl.

The file only grows. A checkpoint's ledger says which of its rows are settled, so a resume trains
the others, also those that came after the checkpoint.
"""

import array
import itertools
import json
import os
from collections.abc import Collection
from pathlib import Path

from paceline import storage
from paceline.data import Row
from paceline.data.columns import Columns
from paceline.data.json_rows import without_repeats
from paceline.data.limits import TOO_DEEP, plain
from paceline.data.pictures import without_inline_images
from paceline.errors import PacelineError, describe
from paceline.models.chat import MAX_CHARACTERS_A_TOKEN
from paceline.types import Prompt
from trainer_svc.rollouts.prompts import Prompts


class Submissions:
    """Keeps the submitted rows, each of which must have the reward's `required` columns."""

    def __init__(self, path: Path, prompts: Prompts, required: Collection[str]) -> None:
        self._path, self._prompts = path, prompts
        self._columns = Columns(prompts.settings, required)
        self._blank = dict.fromkeys(prompts.rows[0])  # A reward may expect any of these.
        self._ends = array.array("q", [0])
        if path.exists():
            with path.open("rb") as file:
                whole = (len(line) for line in file if line.endswith(b"\n"))
                self._ends.extend(itertools.accumulate(whole))

    @property
    def count(self) -> int:
        return len(self._ends) - 1

    def checked(self, text: str) -> Row:
        """Raises ValueError for a row that the data could not hold, or that would be skipped."""
        try:
            row = self._columns.row(plain(json.loads(text, object_pairs_hook=without_repeats)))
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        except json.JSONDecodeError as error:
            raise ValueError(f"not valid JSON: {error}") from None
        limit = self._prompts.spec.max_length
        try:
            shown = without_inline_images(row["prompt"]), row.get("tools") or ""
            may_fit = sum(len(str(part)) for part in shown) <= MAX_CHARACTERS_A_TOKEN * limit
            fits = may_fit and self._prompts.encoded(0, 0, row)
        except Exception as error:
            raise ValueError(f"cannot encode the prompt: {describe(error)}") from None
        if not fits:
            raise ValueError(f"the prompt is not shorter than model.max_length, {limit} tokens")
        return row

    def add(self, rows: list[Row]) -> range:
        """Appends the rows, blocks until they are on the disk, and returns their prompt ids."""
        lines = [json.dumps(row).encode() + b"\n" for row in rows]
        with storage.writing(self._path), self._path.open("ab", buffering=0) as file:
            file.truncate(self._ends[-1])  # A crash may have left a torn line.
            try:
                left = memoryview(b"".join(lines))
                while left:
                    left = left[file.write(left) :]
                os.fsync(file.fileno())
                storage.fsync(self._path.parent)
            except OSError:
                file.truncate(self._ends[-1])
                raise
        first = len(self._prompts.rows) + self.count
        for line in lines:
            self._ends.append(self._ends[-1] + len(line))
        return range(first, first + len(lines))

    def get(self, epoch: int, row: int) -> Prompt | None:
        """Returns a submitted row's prompt, or None if it leaves no room for a completion."""
        index = row - len(self._prompts.rows)
        try:
            with self._path.open("rb") as file:
                file.seek(self._ends[index])
                return self._prompts.encoded(epoch, row, self._blank | json.loads(file.readline()))
        except Exception as error:
            raise PacelineError(f"{self._path}:{index + 1}: {describe(error)}") from None
