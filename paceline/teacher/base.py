"""Defines `Teacher`, and what it reads."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from paceline.types import Completion, Floats, Ids, Prompt

PROBE_TEXT = "What's 12345 + 678.9?\n\n\tNaïve  tokenizers differ: def f(x): return 日本語"


class Targets(NamedTuple):
    """One sequence of a completion, or of an episode."""

    tokens: Ids
    positions: Ids
    """The sampled tokens stand here."""
    kept: Sequence[Ids] = ()
    """Under top-k or top-p, these are the ids that each of them was sampled from."""

    @classmethod
    def of(cls, completion: Completion, prompt: Prompt) -> list[Self]:
        found, start = [], 0
        kept = np.split(completion.kept_ids, completion.kept_counts.cumsum())[:-1]
        for inputs, before in completion.sequences(prompt):
            stop = start + len(before)
            tokens = np.append(inputs, completion.tokens[stop - 1])
            found.append(cls(tokens, before + 1, kept[start:stop]))
            start = stop
        return found


class Teacher(Protocol):
    """Constructing one raises unless its tokenizer is the student's."""

    async def logprobs(self, sequences: list[Targets], temperature: float) -> list[Floats]:
        """Returns the logprobs of each sequence's sampled tokens."""

    def sleep(self) -> None:
        """Frees the GPU until the next call."""
