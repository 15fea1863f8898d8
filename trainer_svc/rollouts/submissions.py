"""Checks the prompts that are submitted to a live run, and keeps them in submitted.jsonl.

The file only grows. A checkpoint's ledger says which of its rows are settled, so a resume trains
the others, also those that came after the checkpoint.
"""

import array
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from paceline import storage
from paceline.config.environments import DEFAULT_ENVIRONMENT
from paceline.data import Row
from paceline.data.columns import Columns
from paceline.data.json_rows import without_repeats
from paceline.data.limits import TOO_DEEP, plain
from paceline.data.pictures import without_inline_images
from paceline.errors import PacelineError, describe
from paceline.models.chat import MAX_CHARACTERS_A_TOKEN
from paceline.types import Prompt, prompt_name
from trainer_svc.rollouts.prompts import Prompts


class Submissions:
    """Keeps the submitted rows. If the run lists environments, each row names its own."""

    def __init__(
        self, path: Path, prompts: Mapping[str, Prompts], required: Mapping[str, Collection[str]]
    ) -> None:
        """Each environment's rows must have the columns that are `required` by its reward."""
        self._path, self._prompts = path, prompts
        self._columns = {n: Columns(own.settings, required[n]) for n, own in prompts.items()}
        self._starts, self._size = {name: array.array("q") for name in prompts}, 0
        if path.exists():
            with path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    try:
                        if line.endswith(b"\n"):
                            self._index(line)
                    except ValueError as error:
                        raise PacelineError(f"{path}:{number}: {error}") from None

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(starts) for name, starts in self._starts.items()}

    def checked(self, text: str) -> Row:
        """Raises ValueError for a row that the data could not hold, or that would be skipped."""
        try:
            record = plain(json.loads(text, object_pairs_hook=without_repeats))
            name = self._environment_of(record)
            row = self._columns[name].row(record)
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        except json.JSONDecodeError as error:
            raise ValueError(f"not valid JSON: {error}") from None
        limit = self._prompts[name].spec.max_length
        try:
            shown = without_inline_images(row["prompt"]), row.get("tools") or ""
            may_fit = sum(len(str(part)) for part in shown) <= MAX_CHARACTERS_A_TOKEN * limit
            fits = may_fit and self._prompts[name].encoded(0, 0, row)
        except Exception as error:
            raise ValueError(f"cannot encode the prompt: {describe(error)}") from None
        if not fits:
            raise ValueError(f"the prompt is not shorter than model.max_length, {limit} tokens")
        return row

    def add(self, rows: list[Row]) -> list[tuple[str, int]]:
        """Appends the rows, and returns each one's environment and id once they are on the disk."""
        lines = [json.dumps(row).encode() + b"\n" for row in rows]
        with storage.writing(self._path), self._path.open("ab", buffering=0) as file:
            file.truncate(self._size)  # A crash may have left a torn line.
            try:
                left = memoryview(b"".join(lines))
                while left:
                    left = left[file.write(left) :]
                os.fsync(file.fileno())
                storage.fsync(self._path.parent)
            except OSError:
                file.truncate(self._size)
                raise
        return [self._index(line) for line in lines]

    def get(self, environment: str, row: int) -> Prompt | None:
        """Returns a submitted row's prompt, or None if it leaves no room for a completion."""
        prompts = self._prompts[environment]
        blank = dict.fromkeys(prompts.rows[0])  # A reward may expect any of these.
        try:
            with self._path.open("rb") as file:
                file.seek(self._starts[environment][row - len(prompts.rows)])
                return prompts.encoded(0, row, blank | json.loads(file.readline()))
        except Exception as error:
            name = prompt_name(environment, row)
            raise PacelineError(f"{self._path}: {name}: {describe(error)}") from None

    def _index(self, line: bytes) -> tuple[str, int]:
        """Notes the file's next line, and returns its environment and its prompt id."""
        name = self._environment_of(json.loads(line))
        self._starts[name].append(self._size)
        self._size += len(line)
        return name, len(self._prompts[name].rows) + len(self._starts[name]) - 1

    def _environment_of(self, record: object) -> str:
        if DEFAULT_ENVIRONMENT in self._prompts:
            return DEFAULT_ENVIRONMENT
        name = record.get("environment") if isinstance(record, dict) else None
        if not isinstance(name, str) or name not in self._prompts:
            raise ValueError(f"the field 'environment' must be one of {', '.join(self._prompts)}")
        return name
