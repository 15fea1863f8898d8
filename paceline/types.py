"""The vocabulary: a prompt is sampled into a group of completions."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from paceline.v1 import rollout_pb2

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Version:
    """One state of the weights. Numbers repeat after a resume; incarnations do not."""

    incarnation: str
    number: int


@dataclass(frozen=True, eq=False)
class Prompt:
    id: int
    """Its row in the data, from 0."""
    epoch: int
    tokens: Ids
    row: dict[str, Any]
    """`prompt` as written, and the other columns."""


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: Ids
    logprobs: Floats
    """One a token, under the distribution that it was drawn from."""
    versions: Ids
    """One a token: the version that sampled it."""
    text: str
    reward: float | None
    finish_reason: str
    scores: dict[str, float] = field(default_factory=dict)
    """By name, what went into the reward or was logged with it."""
    kept_counts: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    """Under top-k or top-p, one a token: how many ids it was drawn from."""
    kept_ids: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    """Those ids, token after token."""

    def to_proto(self) -> rollout_pb2.Completion:
        return rollout_pb2.Completion(
            tokens=self.tokens.tobytes(),
            logprobs=self.logprobs.tobytes(),
            versions=self.versions.tobytes(),
            text=self.text,
            reward=self.reward,
            finish_reason=self.finish_reason,
            scores=self.scores,
            kept_counts=self.kept_counts.tobytes(),
            kept_ids=self.kept_ids.tobytes(),
        )

    @classmethod
    def from_proto(cls, message: rollout_pb2.Completion) -> Self:
        return cls(
            tokens=np.frombuffer(message.tokens, np.int32),
            logprobs=np.frombuffer(message.logprobs, np.float32),
            versions=np.frombuffer(message.versions, np.int32),
            text=message.text,
            reward=message.reward if message.HasField("reward") else None,
            finish_reason=message.finish_reason,
            scores=dict(sorted(message.scores.items())),
            kept_counts=np.frombuffer(message.kept_counts, np.int32),
            kept_ids=np.frombuffer(message.kept_ids, np.int32),
        )


@dataclass(frozen=True, eq=False)
class Group:
    prompt: Prompt
    completions: list[Completion]
    reward_error: str = ""

    @property
    def rewards(self) -> list[float]:
        """Of the completions that have one."""
        return [c.reward for c in self.completions if c.reward is not None]

    @property
    def is_flat(self) -> bool:
        """No completion is better than another, so there is nothing to learn."""
        return len(set(self.rewards)) < 2

    @property
    def oldest_version(self) -> int:
        return min(int(completion.versions.min()) for completion in self.completions)
