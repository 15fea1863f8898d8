"""Sorts what a reward function returned and logged into numbers and text."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from paceline.rewards.veto import as_score

MAX_TEXTS, MAX_TEXT_LENGTH = 16, 4000

Scores = dict[str, list[float | None]]
"""By name, one value a completion. None stands for None or NaN."""


class Outcome(NamedTuple):
    """What one function gave for a group."""

    scores: Scores
    """Its scores are under "", and the numbers that it logged under "/name"."""
    texts: dict[str, list[str | None]]

    @classmethod
    def of(cls, scores: Sequence[Any], logged: Mapping[str, Sequence[Any]]) -> Self:
        outcome = cls({"": list(map(as_score, scores))}, {})
        for name, values in logged.items():
            if len(values) != len(scores):
                continue
            if all(isinstance(value, numbers.Real | None) for value in values):
                outcome.scores[f"/{name}"] = list(map(as_score, values))
            elif len(outcome.texts) < MAX_TEXTS:
                texts = [None if value is None else shortened(str(value)) for value in values]
                outcome.texts[shortened(str(name), 100)] = texts
        return outcome


def shortened(text: str, limit: int = MAX_TEXT_LENGTH) -> str:
    """Returns valid Unicode of at most `limit` characters, cut in the middle if need be."""
    if len(text) > limit:
        half = (limit - 7) // 2
        text = f"{text[:half]} [...] {text[len(text) - half :]}"
    return text.encode(errors="replace").decode()
