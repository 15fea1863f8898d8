"""Indexes rollouts.jsonl by group, a block at a time, beginning where the reader is looking."""

import bisect
import itertools
import operator
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError
from paceline.view.records import Records
from paceline.view.rollouts import skim

BLOCK_BYTES = 4 << 20
QUERY_SECONDS = 30

# A group that spans two blocks has one row in `groups`, and two in `texts`.
_SCHEMA = """
DROP TABLE IF EXISTS groups;
DROP TABLE IF EXISTS texts;
CREATE TABLE groups (
    step, environment, prompt_id, epoch, start INTEGER, stop INTEGER, scored, total, squares,
    PRIMARY KEY (step, environment, prompt_id, epoch)
) WITHOUT ROWID;
CREATE TABLE texts (start INTEGER PRIMARY KEY, text BLOB);
"""
_ADD_GROUP = """
INSERT INTO groups VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (step, environment, prompt_id, epoch) DO UPDATE SET
    start = min(start, excluded.start), stop = max(stop, excluded.stop),
    scored = scored + excluded.scored, total = total + excluded.total,
    squares = squares + excluded.squares
"""


def searchable(text: str) -> bytes:
    return text.casefold().encode(errors="replace")


class Index:
    """Keeps each group's place, rewards and text in SQLite. It is for one thread at a time.

    The database is a temporary file with no name, so memory stays bounded, nothing is left behind,
    and the run folder is only read.
    """

    def __init__(self, path: Path) -> None:
        self.records = Records(path)
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.row_factory = sqlite3.Row
        # Large pages and Python's substring search together take a third of the time of `instr`.
        self._database.execute("PRAGMA page_size = 65536")
        self._database.create_function("contains", 2, operator.contains)
        self.focus = 0
        """The block nearest to this offset is read next."""
        self._unread: list[tuple[int, int]] = []  # The blocks, as ranges of bytes, in order.
        self._clear()

    @property
    def progress(self) -> float:
        return 1 - sum(end - start for start, end in self._unread) / (self.records.size or 1)

    def refresh(self) -> None:
        """Notes what the run has written since, and starts again after a resume."""
        known = self.records.size
        if self.records.refresh():
            known = 0
            self._clear()
        edges = [*range(known, self.records.size, BLOCK_BYTES), self.records.size]
        self._unread += itertools.pairwise(edges)

    def advance(self) -> bool:
        """Reads one block, and returns whether any are left."""
        if self._unread:
            after = bisect.bisect(self._unread, (self.focus,))
            beside = range(max(after - 1, 0), min(after + 1, len(self._unread)))
            self._read(min(beside, key=lambda n: abs(sum(self._unread[n]) / 2 - self.focus)))
        return bool(self._unread)

    def read_step(self, step: int) -> None:
        if self._unread:
            first, last = self.records.offset_of(step), self.records.offset_of(step + 1)
            for n, (start, end) in reversed(list(enumerate(self._unread))):
                if start < last and first < end:
                    self._read(n)

    def select(self, query: str, values: dict[str, Any]) -> Iterator[sqlite3.Row]:
        deadline = time.monotonic() + QUERY_SECONDS
        self._database.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        try:
            yield from self._database.execute(query, values)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_INTERRUPT:
                raise
            raise PacelineError(
                f"the search took over {QUERY_SECONDS} s: try fewer steps"
            ) from None
        finally:
            self._database.set_progress_handler(None, 0)

    def _clear(self) -> None:
        self._database.executescript(_SCHEMA)
        self._unread.clear()
        self.environments, self.damaged_lines = set[str](), 0

    def _read(self, block: int) -> None:
        lines = self.records.lines(*self._unread[block])
        parsed = [(skim(line), start, start + len(line)) for start, line in lines]
        whole = [(rollout, start, stop) for rollout, start, stop in parsed if rollout]
        groups = itertools.groupby(
            whole, lambda one: (one[0].step, one[0].environment, one[0].prompt_id, one[0].epoch)
        )
        with self._database as database:
            for key, members in groups:
                rollouts, starts, stops = zip(*members, strict=True)
                rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
                sums = len(rewards), float(sum(rewards)), sum(r * r for r in rewards)
                database.execute(_ADD_GROUP, (*key, starts[0], stops[-1], *sums))
                # Episodes repeat their prompt, and completions each other.
                texts = dict.fromkeys(rollouts[0].asked() + [t for r in rollouts for t in r.said()])
                text = searchable("\0".join(texts))
                database.execute("INSERT INTO texts VALUES (?, ?)", (starts[0], text))
                self.environments.add(key[1])
        self.damaged_lines += len(parsed) - len(whole)
        del self._unread[block]
