"""Hands out the rows, epoch after epoch, and records what became of each. No I/O, no clock."""

from collections import Counter
from typing import Any, Literal

import numpy as np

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
    ) -> None:
        self._rows, self._seed, self._shuffle = rows, seed, shuffle
        state = state or {"outcomes": {}}
        self._data, self._extra = _Cursor(state), _Cursor(state.get("submitted", {}))
        self._order = -1, np.empty(0, int)
        self.outcomes: Counter[str] = Counter(state["outcomes"])
        self.submitted = max(submitted, self._extra.next)

    def submit(self, count: int) -> None:
        self.submitted += count

    @property
    def waiting(self) -> int:
        """The number of submitted prompts that are yet to be drawn."""
        return self.submitted - self._extra.next + len(self._extra.unsettled)

    def draw(self) -> tuple[int, int]:
        """Returns the next (epoch, row). Submitted prompts go before the data."""
        if self.waiting:
            position = self._extra.take()
            self._extra.drawn[0, self._rows + position] = position
            return 0, self._rows + position
        epoch, offset = divmod(position := self._data.take(), self._rows)
        row = int(self._order_of(epoch)[offset]) if self._shuffle else offset
        self._data.drawn[epoch, row] = position
        return epoch, row

    def settle(self, epoch: int, row: int, outcome: Outcome) -> None:
        del (self._data if row < self._rows else self._extra).drawn[epoch, row]
        self.outcomes[outcome] += 1

    def state(self) -> dict[str, Any]:
        extra = {"submitted": self._extra.state()} if self._extra.next else {}
        return self._data.state() | extra | {"outcomes": dict(self.outcomes)}

    def _order_of(self, epoch: int) -> np.ndarray:
        if self._order[0] != epoch:
            # NumPy promises that RandomState's stream never changes; checkpoints rely on that.
            seed = np.random.SeedSequence([self._seed, epoch]).generate_state(4)
            self._order = epoch, np.random.RandomState(seed).permutation(self._rows)
        return self._order[1]
