"""Lays out a micro-batch's sequences so that each shared prefix is computed once.

Such prefixes are a group's prompt, a system prompt across groups, and completions that open alike.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from paceline.types import Ids, Prompt


class Branch(NamedTuple):
    """A branch is a prompt with one completion, or one sequence of an episode."""

    tokens: Ids
    target_positions: Ids  # The positions that predict sampled tokens.
    prompt: Prompt
    experts: bytes
    owner: int
    """0, unless images or replayed experts make equal tokens compute differently. Branches of one
    owner then share their prompt, and nothing else."""


@dataclass(frozen=True)
class PrefixTree:
    """Holds the tokens that the model reads, and where each branch lies in them."""

    inputs: Ids
    paths: list[Ids]
    """For each branch, where its tokens lie in `inputs`. `AttentionMetadata.of` takes them."""
    logit_indices: Ids
    """For each target, the input whose hidden state predicts it."""
    segments: list[tuple[Branch, int]]
    """The branches in the order of `inputs`, each with the length of its shared prefix."""

    @classmethod
    def of(cls, branches: list[Branch]) -> Self:
        # Once sorted, no earlier branch has more in common with one than its neighbour has.
        order = sorted(enumerate(branches), key=lambda b: (b[1].owner, b[1].tokens.tobytes()))
        segments: list[tuple[Branch, int]] = []
        paths, path, size = {}, np.empty(0, np.int32), 0
        for number, branch in order:
            shared = _shared_prefix_length(segments[-1][0], branch) if segments else 0
            own = np.arange(size, size + len(branch.tokens) - shared, dtype=np.int32)
            paths[number] = path = np.concatenate([path[:shared], own])
            segments.append((branch, shared))
            size += len(own)
        inputs = np.concatenate([branch.tokens[shared:] for branch, shared in segments])
        indices = [paths[n][branch.target_positions] for n, branch in enumerate(branches)]
        return cls(inputs, list(paths.values()), np.concatenate(indices), segments)

    def experts(self) -> NDArray[np.uint8] | None:
        """Returns the sampler's experts as [inputs, layers x top-k], or None without replay."""
        if not all(branch.experts for branch, _ in self.segments):
            return None
        tables = [
            np.frombuffer(branch.experts, np.uint8).reshape(len(branch.tokens), -1)[shared:]
            for branch, shared in self.segments
        ]
        return np.concatenate(tables)


def _shared_prefix_length(a: Branch, b: Branch) -> int:
    if a.owner != b.owner or (a.owner and a.prompt is not b.prompt):
        return 0
    length = min(len(a.tokens), len(b.tokens))
    if a.owner:
        length = min(length, len(a.prompt.tokens))
    return int(np.append(a.tokens[:length] != b.tokens[:length], True).argmax())
