"""Hands out the rows, epoch after epoch, and records what became of each. No I/O, no clock."""

from collections import Counter
from typing import Any, Literal

import numpy as np

Outcome = Literal["trained", "filtered", "skipped", "failed"]


class Ledger:
    """A position counts through all epochs: position = epoch * rows + place in the epoch."""

    def __init__(self, rows: int, seed: int, shuffle: bool, state: dict[str, Any] | None = None):
        self._rows, self._seed, self._shuffle = rows, seed, shuffle
        state = state or {"next": 0, "unsettled": [], "outcomes": {}}
        self._next: int = state["next"]
        self._again: list[int] = sorted(state["unsettled"], reverse=True)
        self._drawn: dict[tuple[int, int], int] = {}  # (epoch, row) -> position
        self._order = -1, np.empty(0, int)
        self.outcomes: Counter[str] = Counter(state["outcomes"])

    def draw(self) -> tuple[int, int]:
        """The next (epoch, row). After a resume, the unsettled ones come first."""
        if self._again:
            position = self._again.pop()
        else:
            position, self._next = self._next, self._next + 1
        epoch, place = divmod(position, self._rows)
        row = int(self._order_of(epoch)[place]) if self._shuffle else place
        self._drawn[epoch, row] = position
        return epoch, row

    def settle(self, epoch: int, row: int, outcome: Outcome) -> None:
        del self._drawn[epoch, row]
        self.outcomes[outcome] += 1

    def state(self) -> dict[str, Any]:
        unsettled = sorted([*self._again, *self._drawn.values()])
        return {"next": self._next, "unsettled": unsettled, "outcomes": dict(self.outcomes)}

    def _order_of(self, epoch: int) -> np.ndarray:
        if self._order[0] != epoch:
            # NumPy promises that RandomState's stream never changes; checkpoints rely on that.
            seed = np.random.SeedSequence([self._seed, epoch]).generate_state(4)
            self._order = epoch, np.random.RandomState(seed).permutation(self._rows)
        return self._order[1]
