"""Defines the types that both services share: a prompt is sampled into a group of completions."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from paceline.config.environments import DEFAULT_ENVIRONMENT
from paceline.images import MAX_PROMPT_PIXELS, Image
from paceline.v1 import rollout_pb2

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Advantage = float | Floats
"""A completion has one advantage, or one for each token."""
ImageTable = dict[tuple[int, int, bytes], int]
"""Numbers the distinct images of some episodes, by their height, width and pixels."""

MAX_EPISODE_PIXELS = 4 * MAX_PROMPT_PIXELS
"""The most pixels in the distinct images of one episode."""


@dataclass(frozen=True)
class Version:
    """One state of the weights. Numbers repeat after a resume; incarnations do not."""

    incarnation: str
    number: int


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt is one row of the data, tokenised. Its id is that row's index in its environment."""

    id: int
    epoch: int
    tokens: Ids
    row: dict[str, Any]
    """The row holds `prompt` as written, and the other columns."""
    images: tuple[Image, ...] = ()
    row_with_images: dict[str, Any] | None = None
    """If there are images, this row also holds the data URLs that `row` leaves out."""
    environment: str = DEFAULT_ENVIRONMENT

    def __str__(self) -> str:
        return prompt_name(self.environment, self.id)


def prompt_name(environment: str, row: int) -> str:
    """Returns what messages call a prompt."""
    return f"prompt {row}" + ("" if environment == DEFAULT_ENVIRONMENT else f" of {environment}")


@dataclass(frozen=True, eq=False)
class Turn:
    """One call of an agent to the model."""

    context: Ids
    """These are the input tokens: if `extends`, only those that follow the previous turn."""
    length: int
    extends: bool
    images: tuple[Image, ...] = ()
    """These are the images in `context`."""

    def to_proto(self, table: ImageTable) -> rollout_pb2.Turn:
        numbers = [table.setdefault((i.height, i.width, i.rgb), len(table)) for i in self.images]
        return rollout_pb2.Turn(
            context=self.context.tobytes(), length=self.length, extends=self.extends, images=numbers
        )

    @classmethod
    def from_proto(cls, message: rollout_pb2.Turn, images: Sequence[Image]) -> Self:
        if any(number >= len(images) for number in message.images):
            raise ValueError("a turn names an image that did not come")
        own = tuple(images[number] for number in message.images)
        return cls(np.frombuffer(message.context, np.int32), message.length, message.extends, own)


class Generated(Protocol):
    """The tokens that an engine has sampled, and what it reported about each."""

    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    top_k_ids: list[Ids]
    experts: bytearray


@dataclass(frozen=True, eq=False)
class Completion:
    """One scored completion of a prompt, or all that was sampled in an agent's episode."""

    tokens: Ids
    logprobs: Floats
    """Each token's logprob is under the distribution that it was sampled from."""
    versions: Ids
    """Each token is stamped with the version that sampled it."""
    text: str
    reward: float | None
    finish_reason: str
    scores: dict[str, float] = field(default_factory=dict)
    """These are the named values that went into the reward, or were logged with it."""
    kept_counts: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    """Under top-k or top-p, this counts the ids that each token was sampled from."""
    kept_ids: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    """The ids that `kept_counts` counts are here, token after token."""
    turns: tuple[Turn, ...] = ()
    """Only an episode has turns, and they take the place of the group's prompt."""
    experts: bytes = b""
    """Under router replay, these are ids as [input tokens, layers, experts a token], prompt first.
    Each is one byte, or two in a model with over 256 experts."""
    is_vetoed: bool = False
    """Whether a reward gave it -inf. Its reward is then the lowest of its group, or None."""
    first_reward: str = ""
    """This names the run's first reward function in `scores`. It is empty for an agent."""
    teacher_logprobs: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    """With a teacher, this is its logprob of each token."""
    extra: dict[str, str] = field(default_factory=dict)
    """This is the text that a reward logged for the completion with `log_extra`."""
    messages_json: str = ""
    """An episode's conversation is here as a JSON list of messages, with the tools' results."""

    @classmethod
    def of(
        cls,
        generated: Generated,
        text: str,
        score: tuple[float | None, dict[str, float]],
        finish_reason: str,
        turns: Sequence[Turn] = (),
    ) -> Self:
        reward, scores = score
        return cls(
            tokens=_array(generated.tokens, "i"),
            logprobs=_array(generated.logprobs, "f"),
            versions=_array(generated.versions, "i"),
            text=text,
            reward=reward,
            finish_reason=finish_reason,
            scores=scores,
            kept_counts=np.array([len(ids) for ids in generated.top_k_ids], np.int32),
            kept_ids=np.concatenate([np.empty(0, np.int32), *generated.top_k_ids]),
            turns=tuple(turns),
            experts=bytes(generated.experts),
        )

    def sequences(self, prompt: Prompt) -> list[tuple[Ids, Ids]]:
        """Returns each input sequence, with the positions in it that predict sampled tokens."""
        sequences: list[tuple[list[int], list[int]]] = []
        sampled = iter(self.tokens.tolist())
        for turn in self.turns or [Turn(prompt.tokens, len(self.tokens), False)]:
            if not turn.extends:
                sequences.append(([], []))
            tokens, positions = sequences[-1]
            tokens += turn.context.tolist()
            positions += range(len(tokens) - 1, len(tokens) - 1 + turn.length)
            tokens += itertools.islice(sampled, turn.length)
        return [(np.array(t[:-1], np.int32), np.array(p, np.int32)) for t, p in sequences]

    def prompts(self, prompt: Prompt) -> list[Prompt]:
        """Returns for each sequence all that was read before its last turn, with its images."""
        ends: list[tuple[int, tuple[Image, ...]]] = []
        for turn in self.turns:
            earlier = ends.pop()[1] if turn.extends else ()
            ends.append((turn.length, earlier + turn.images))
        if not ends:
            return [prompt]
        return [
            Prompt(prompt.id, prompt.epoch, tokens[: len(tokens) + 1 - last], prompt.row, images)
            for (tokens, _), (last, images) in zip(self.sequences(prompt), ends, strict=True)
        ]

    def to_proto(self, table: ImageTable | None = None) -> rollout_pb2.Completion:
        """The images of its turns are added to `table`, which must travel beside the message."""
        table = {} if table is None else table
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
            teacher_logprobs=self.teacher_logprobs.tobytes(),
            extra=self.extra,
            messages_json=self.messages_json,
            turns=[turn.to_proto(table) for turn in self.turns],
        )

    @classmethod
    def from_proto(cls, message: rollout_pb2.Completion, images: Sequence[Image] = ()) -> Self:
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
            teacher_logprobs=np.frombuffer(message.teacher_logprobs, np.float32),
            extra=dict(sorted(message.extra.items())),
            messages_json=message.messages_json,
            turns=tuple(Turn.from_proto(turn, images) for turn in message.turns),
        )


@dataclass(frozen=True, eq=False)
class Group:
    """The completions of one prompt, whose rewards GRPO compares."""

    prompt: Prompt
    completions: list[Completion]
    reward_error: str = ""
    decoding: tuple[int, int, float] = (0, 0, 0.0)
    """The replica's decode steps, tokens and seconds since its previous group are counted here."""
    reward_error_is_fatal: bool = False
    """Whether the run's settings cause `reward_error`, so that no retry can help."""

    @property
    def rewards(self) -> list[float]:
        return [c.reward for c in self.completions if c.reward is not None]

    @property
    def is_flat(self) -> bool:
        """Whether all rewards are equal, so that there is nothing to learn."""
        return len(set(self.rewards)) < 2

    @property
    def oldest_version(self) -> int:
        return min(int(completion.versions.min()) for completion in self.completions)


def _array(values: Sequence[float], code: str) -> NDArray[Any]:
    """Converts a list in a third of `np.array`'s time, so the engine waits less for the GIL."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)
