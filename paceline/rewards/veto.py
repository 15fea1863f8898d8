"""A score of -inf is a veto: that completion ranks below every other of its group."""

import math
from collections.abc import Sequence
from typing import Any

VETO = -math.inf
_LARGEST = 1e100  # Sums and squares of larger numbers could overflow in a mean or a deviation.


def as_score(value: Any) -> float | None:
    """Returns a number as a float, infinite if it is huge. None and NaN give None."""
    if value is None:
        return None
    number = value if isinstance(value, int) else math.fsum([value])  # Unlike float, takes no text.
    if abs(number) > _LARGEST:
        return math.inf if number > 0 else -math.inf
    return None if math.isnan(number) else float(number)


def as_reward(value: Any) -> float | None:
    """Returns a finite reward, a veto, or None for a completion that is unscored."""
    score = as_score(value)
    return None if score == math.inf else score


def with_vetoes_last(rewards: Sequence[float | None]) -> list[float | None]:
    """Returns a group's rewards with each veto replaced by a finite reward below all the others.

    It lies below the lowest by the spread of the others, and by at least 1. With no others to be
    worse than, a vetoed completion is unscored.
    """
    others = [reward for reward in rewards if reward is not None and reward != VETO]
    last = min(others) - max(1.0, max(others) - min(others)) if others else None
    return [last if reward == VETO else reward for reward in rewards]
