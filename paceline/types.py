"""The vocabulary: a prompt is sampled into a group of completions."""

from dataclasses import dataclass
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

    def to_proto(self) -> rollout_pb2.Completion:
        return rollout_pb2.Completion(
            tokens=self.tokens.tobytes(),
            logprobs=self.logprobs.tobytes(),
            versions=self.versions.tobytes(),
            text=self.text,
            reward=self.reward,
            finish_reason=self.finish_reason,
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
        )


@dataclass(frozen=True, eq=False)
class Group:
    prompt: Prompt
    completions: list[Completion]
    reward_error: str = ""

    @property
    def oldest_version(self) -> int:
        return min(int(completion.versions.min()) for completion in self.completions)
