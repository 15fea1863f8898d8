"""Hands out an environment's rows, epoch after epoch, and records what became of each."""

import logging
from collections import Counter
from typing import Any, Literal

import numpy as np

log = logging.getLogger(__name__)

Outcome = Literal["trained", "filtered", "skipped", "failed"]


class _Cursor:
    """Counts through positions. After a resume, the unsettled ones come first."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.next: int = state.get("next", 0)
        self.unsettled: list[int] = sorted(state.get("unsettled", []), reverse=True)
        self.drawn: dict[tuple[int, int], int] = {}  # (epoch, row) -> position

    def take(self) -> int:
        if self.unsettled:
            return self.unsettled.pop()
        self.next += 1
        return self.next - 1

    def state(self) -> dict[str, Any]:
        return {"next": self.next, "unsettled": sorted([*self.unsettled, *self.drawn.values()])}


class Ledger:
    """Names each prompt by a position that counts through all epochs: epoch * rows + offset.

    Submitted prompts have positions of their own, and are rows past the data's, in epoch 0 alone.
    """

    def __init__(
        self,
        rows: int,
        seed: int,
        shuffle: bool,
        state: dict[str, Any] | None = None,
        submitted: int = 0,
        solved_at: float | None = None,
    ) -> None:
        """A row that is settled with a reward of `solved_at` or more is not drawn again."""
        self.rows, self._seed, self._shuffle = rows, seed, shuffle
        state = state or {"outcomes": {}}
        self._data, self._extra = _Cursor(state), _Cursor(state.get("submitted", {}))
        self._solved_at = solved_at
        self._solved = set[int](() if solved_at is None else state.get("solved", ()))
        self._too_long = set[int](state.get("too_long", ()))
        self._order = -1, np.empty(0, int)
        self.outcomes: Counter[str] = Counter(state["outcomes"])
        self.submitted = max(submitted, self._extra.next)

    def submit(self, count: int) -> None:
        self.submitted += count

    @property
    def waiting(self) -> int:
        """The number of submitted prompts that are yet to be drawn."""
        return self.submitted - self._extra.next + len(self._extra.unsettled)

    @property
    def in_flight(self) -> int:
        """The number of the data's prompts that are drawn, and not yet settled."""
        return len(self._data.drawn)

    def draw(self) -> tuple[int, int]:
        """Returns the next (epoch, row). Submitted prompts go before the data."""
        if self.waiting:
            position = self._extra.take()
            self._extra.drawn[0, self.rows + position] = position
            return 0, self.rows + position
        if self._solved and len(self._solved) + len(self._too_long) >= self.rows:
            log.warning("All %d prompts were solved, so they are drawn again", len(self._solved))
            self._solved.clear()
        while True:
            epoch, offset = divmod(position := self._data.take(), self.rows)
            row = int(self._order_of(epoch)[offset]) if self._shuffle else offset
            if row not in self._solved:
                self._data.drawn[epoch, row] = position
                return epoch, row
            self.outcomes["solved"] += 1

    def settle(self, epoch: int, row: int, outcome: Outcome, reward: float | None = None) -> None:
        del (self._data if row < self.rows else self._extra).drawn[epoch, row]
        self.outcomes[outcome] += 1
        if self._solved_at is None or row >= self.rows:
            return
        if outcome == "skipped":  # It can never be solved, and must not pass for work that is left.
            self._too_long.add(row)
        elif reward is not None and reward >= self._solved_at:
            self._solved.add(row)

    def state(self) -> dict[str, Any]:
        extra = {
            "submitted": self._extra.next and self._extra.state(),
            "solved": sorted(self._solved),
            "too_long": sorted(self._too_long),
        }
        given = {key: value for key, value in extra.items() if value}
        return self._data.state() | given | {"outcomes": dict(self.outcomes)}

    def _order_of(self, epoch: int) -> np.ndarray:
        if self._order[0] != epoch:
            # NumPy promises that RandomState's stream never changes; checkpoints rely on that.
            seed = np.random.SeedSequence([self._seed, epoch]).generate_state(4)
            self._order = epoch, np.random.RandomState(seed).permutation(self.rows)
        return self._order[1]
