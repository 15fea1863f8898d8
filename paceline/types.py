"""The vocabulary: a prompt is sampled into a group of completions."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from paceline.images import Image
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
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, eq=False)
class Turn:
    """One call of an agent to the model."""

    context: Ids
    """What the model read before it sampled, after the turn before if this extends that."""
    length: int
    extends: bool


class Drawn(Protocol):
    """What an engine has sampled, one item a token."""

    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    kept: list[Ids]
    experts: bytearray


@dataclass(frozen=True, eq=False)
class Completion:
    """Of one prompt, or all that was sampled in an agent's episode."""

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
    turns: tuple[Turn, ...] = ()
    """Of an episode. The group's prompt then plays no part."""
    experts: bytes = b""
    """Under router replay: uint8 [tokens read, layers, experts a token], the prompt's first."""
    is_vetoed: bool = False
    """Whether a reward gave it -inf. Its reward is then the lowest of its group, or None."""
    first_reward: str = ""
    """The name in `scores` of the run's first reward function. Empty from an agent."""

    @classmethod
    def of(
        cls,
        drawn: Drawn,
        text: str,
        score: tuple[float | None, dict[str, float]],
        finish_reason: str,
        turns: Sequence[Turn] = (),
    ) -> Self:
        return cls(
            tokens=_array(drawn.tokens, "i"),
            logprobs=_array(drawn.logprobs, "f"),
            versions=_array(drawn.versions, "i"),
            text=text,
            reward=score[0],
            finish_reason=finish_reason,
            scores=score[1],
            kept_counts=np.array([len(ids) for ids in drawn.kept], np.int32),
            kept_ids=np.concatenate([np.empty(0, np.int32), *drawn.kept]),
            turns=tuple(turns),
            experts=bytes(drawn.experts),
        )

    def sequences(self, prompt: Prompt) -> list[tuple[Ids, Ids]]:
        """Each run of tokens that the model reads, with the places that predict sampled ones."""
        runs: list[tuple[list[int], list[int]]] = []
        sampled = iter(self.tokens.tolist())
        for turn in self.turns or [Turn(prompt.tokens, len(self.tokens), False)]:
            if not turn.extends:
                runs.append(([], []))
            tokens, places = runs[-1]
            tokens += turn.context.tolist()
            places += range(len(tokens) - 1, len(tokens) - 1 + turn.length)
            tokens += itertools.islice(sampled, turn.length)
        return [(np.array(t[:-1], np.int32), np.array(p, np.int32)) for t, p in runs]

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
            experts=self.experts,
            is_vetoed=self.is_vetoed,
            first_reward=self.first_reward,
            turns=[
                rollout_pb2.Turn(context=t.context.tobytes(), length=t.length, extends=t.extends)
                for t in self.turns
            ],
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
            experts=message.experts,
            is_vetoed=message.is_vetoed,
            first_reward=message.first_reward,
            turns=tuple(
                Turn(np.frombuffer(t.context, np.int32), t.length, t.extends) for t in message.turns
            ),
        )


@dataclass(frozen=True, eq=False)
class Group:
    prompt: Prompt
    completions: list[Completion]
    reward_error: str = ""
    decoding: tuple[int, int, float] = (0, 0, 0.0)
    """Its replica's steps, tokens and seconds, since that answered with the group before."""
    reward_error_is_fatal: bool = False
    """Whether the run's settings cause `reward_error`, so that no retry can help."""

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


def _array(values: Sequence[float], code: str) -> NDArray[Any]:
    """In a third of `np.array`'s time, which would be taken from the engine's thread."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)
