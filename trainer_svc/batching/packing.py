"""Packs completions into micro-batches without padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import starmap
from typing import Any, Self

import numpy as np

from paceline.config import Config
from paceline.images import Image
from paceline.types import Completion, Floats, Group, Ids, Prompt
from paceline.v1 import rollout_pb2
from trainer_svc.algorithm.advantages import group_advantages, shaped_rewards
from trainer_svc.batching.prefix_tree import Branch, PrefixTree


@dataclass
class MicroBatch:
    """One micro-batch. Its *targets* are the tokens of its completions, in order."""

    parts: dict[Prompt, list[Completion]] = field(default_factory=dict)
    advantages: list[float] = field(default_factory=list)
    """One a completion."""
    size: int = 0
    """The most tokens that the model may read, which is with each prompt once."""
    start_logprobs: Floats | None = None
    """Of the targets, under the weights with which the step began, once they are known."""
    weight: float = 1.0

    @classmethod
    def blank(cls) -> Self:
        """Adds nothing. It is for a rank that has no pack, but must join the others' passes."""
        one = np.zeros(1, np.int32)
        micro_batch, completion = (
            cls(weight=0),
            Completion(one, np.zeros(1, np.float32), one, "", 0, ""),
        )
        micro_batch.add(Prompt(0, 0, one, {}), completion, 0)
        return micro_batch

    def to_wire(self) -> Any:
        """For another rank."""
        parts = [
            (
                prompt.tokens,
                [(image.height, image.width, image.rgb) for image in prompt.images],
                [completion.to_proto().SerializeToString() for completion in part],
            )
            for prompt, part in self.parts.items()
        ]
        start = None if self.start_logprobs is None else self.start_logprobs.tobytes()
        return parts, self.advantages, self.size, start, self.weight

    @classmethod
    def from_wire(cls, message: Any) -> Self:
        parts, advantages, size, start, weight = message
        decode = rollout_pb2.Completion.FromString
        revived = {
            Prompt(0, 0, np.frombuffer(tokens, np.int32), {}, tuple(starmap(Image.raw, images))): [
                Completion.from_proto(decode(bytes(item))) for item in part
            ]
            for tokens, images, part in parts
        }
        return cls(revived, advantages, size, start and np.frombuffer(start, np.float32), weight)

    @property
    def completions(self) -> list[Completion]:
        return [completion for part in self.parts.values() for completion in part]

    def cost(self, prompt: Prompt, completion: Completion) -> int:
        if completion.turns:
            return sum(len(tokens) for tokens, _ in completion.sequences(prompt))
        # A completion's last token predicts nothing, so it is not read.
        return len(completion.tokens) - 1 + (0 if prompt in self.parts else len(prompt.tokens))

    def add(self, prompt: Prompt, completion: Completion, advantage: float) -> None:
        self.size += self.cost(prompt, completion)
        self.parts.setdefault(prompt, []).append(completion)
        self.advantages.append(advantage)

    def branches(self) -> list[Branch]:
        """In the order of their targets."""
        return [
            Branch(*sequence, prompt, c.experts, owner if prompt.images or c.experts else 0)
            for owner, (prompt, completions) in enumerate(self.parts.items(), 1)
            for c in completions
            for sequence in c.sequences(prompt)
        ]

    @cached_property
    def tree(self) -> PrefixTree:
        """Once the pack is full."""
        return PrefixTree.of(self.branches())

    def targets(self) -> Ids:
        return np.concatenate([completion.tokens for completion in self.completions])

    def sampler_logprobs(self) -> Floats:
        return np.concatenate([completion.logprobs for completion in self.completions])

    def kept(self) -> Ids | None:
        """[targets, most kept]: the ids that each was drawn from, padded with -1. None for all."""
        counts = np.concatenate([completion.kept_counts for completion in self.completions])
        if not len(counts):
            return None
        table = np.full((len(counts), counts.max()), -1, np.int32)
        ids = np.concatenate([completion.kept_ids for completion in self.completions])
        table[np.arange(counts.max()) < counts[:, None]] = ids
        return table

    def per_target(self, values: Sequence[float], dtype: type = np.float32) -> np.ndarray:
        """Spreads one value a completion over its targets."""
        return np.repeat(np.array(values, dtype), [len(c.tokens) for c in self.completions])


class Packer:
    def __init__(self, config: Config) -> None:
        self._config, self._budget, self._micro_batch = (
            config,
            config.trainer.micro_batch_tokens,
            MicroBatch(),
        )

    def add(self, group: Group) -> Iterator[MicroBatch]:
        """Yields the packs that this group fills. A sequence over the budget goes alone."""
        settings = self._config.algorithm
        rewards = shaped_rewards(self._config, group.completions)
        advantages = group_advantages(rewards, settings.advantage)
        for completion, advantage in zip(group.completions, advantages, strict=True):
            is_masked = settings.mask_truncated and completion.finish_reason == "length"
            if completion.reward is not None and not is_masked:
                if (
                    self._micro_batch.size + self._micro_batch.cost(group.prompt, completion)
                    > self._budget
                ):
                    yield from self.flush()
                self._micro_batch.add(group.prompt, completion, advantage)

    def flush(self) -> Iterator[MicroBatch]:
        micro_batch, self._micro_batch = self._micro_batch, MicroBatch()
        if micro_batch.parts:
            yield micro_batch
