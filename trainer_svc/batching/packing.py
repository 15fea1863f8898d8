"""Packs completions into micro-batches without padding."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from paceline.images import Image
from paceline.types import Advantage, Completion, Floats, Ids, ImageTable, Prompt
from paceline.v1 import rollout_pb2
from trainer_svc.batching.prefix_tree import Branch, PrefixTree


@dataclass
class MicroBatch:
    """Holds one forward pass's input. Its *targets* are its completions' tokens, in order."""

    parts: dict[Prompt, list[Completion]] = field(default_factory=dict)
    advantages: list[Advantage] = field(default_factory=list)  # One for each completion.
    size: int = 0  # The model reads at most this many tokens, as it reads each prompt once.
    start_logprobs: Floats | None = None  # Under the step's initial weights, once they are known.
    weight: float = 1.0

    @classmethod
    def blank(cls) -> Self:
        """Returns padding for a rank that has no micro-batch, but must join the collectives."""
        token, blank = np.zeros(1, np.int32), cls(weight=0)
        completion = Completion(token, np.zeros(1, np.float32), token, "", 0, "")
        blank.add(Prompt(0, 0, token, {}), completion, 0)
        return blank

    def to_wire(self) -> dict[str, Any]:
        """Returns the sendable values from which another rank rebuilds it."""
        table: ImageTable = {}
        parts = [
            {
                "tokens": prompt.tokens,
                "images": prompt.images,
                "completions": [c.to_proto(table).SerializeToString() for c in completions],
            }
            for prompt, completions in self.parts.items()
        ]
        rest = {f.name: getattr(self, f.name) for f in fields(self)}
        return rest | {"parts": parts, "turn_images": [Image.raw(*image) for image in table]}

    @classmethod
    def from_wire(cls, message: dict[str, Any]) -> Self:
        parts, parse = {}, rollout_pb2.Completion.FromString
        rest = dict(message)
        images = rest.pop("turn_images")
        for part in message["parts"]:
            prompt = Prompt(0, 0, part["tokens"], {}, tuple(part["images"]))
            parts[prompt] = [
                Completion.from_proto(parse(bytes(c)), images) for c in part["completions"]
            ]
        return replace(cls(**rest), parts=parts)

    @property
    def completions(self) -> list[Completion]:
        return [completion for part in self.parts.values() for completion in part]

    def cost(self, prompt: Prompt, completion: Completion) -> int:
        if completion.turns:
            return sum(_sequence_lengths(completion))
        # A completion's last token predicts nothing, so it is not read.
        return len(completion.tokens) - 1 + (0 if prompt in self.parts else len(prompt.tokens))

    def add(self, prompt: Prompt, completion: Completion, advantage: Advantage) -> None:
        self.size += self.cost(prompt, completion)
        self.parts.setdefault(prompt, []).append(completion)
        later = itertools.takewhile(lambda other: other is not prompt, reversed(self.parts))
        place = len(self.advantages) - sum(len(self.parts[other]) for other in later)
        self.advantages.insert(place, advantage)

    def pairs(self) -> int:
        """Returns about how many pairs of tokens attend, if only each prompt is shared."""
        squares = 0
        for prompt, completions in self.parts.items():
            shared = len(prompt.tokens)
            lengths = [shared + len(one.tokens) for one in completions if not one.turns]
            squares += sum(n * n - shared * shared for n in lengths) + bool(lengths) * shared**2
            squares += sum(n * n for one in completions for n in _sequence_lengths(one))
        return squares // 2

    def branches(self) -> list[Branch]:
        """Returns the sequences that the model reads, in the order of their targets."""
        branches, owners = [], dict[Prompt, int]()
        for prompt, completions in self.parts.items():
            for c in completions:
                for sequence, own in zip(c.sequences(prompt), c.prompts(prompt), strict=True):
                    is_apart = own.images or c.experts
                    owner = owners.setdefault(own, len(owners) + 1) if is_apart else 0
                    branches.append(Branch(*sequence, own, c.experts, owner))
        return branches

    @cached_property
    def tree(self) -> PrefixTree:
        """The prefix tree is cached, so add nothing after reading it."""
        return PrefixTree.of(self.branches())

    def targets(self) -> Ids:
        return np.concatenate([completion.tokens for completion in self.completions])

    def sampler_logprobs(self) -> Floats:
        return np.concatenate([completion.logprobs for completion in self.completions])

    def top_k_ids(self) -> Ids | None:
        """Returns the top-k ids of each target, as [targets, k] padded with -1, or None if off."""
        counts = np.concatenate([completion.kept_counts for completion in self.completions])
        if not len(counts):
            return None
        table = np.full((len(counts), counts.max()), -1, np.int32)
        ids = np.concatenate([completion.kept_ids for completion in self.completions])
        table[np.arange(counts.max()) < counts[:, None]] = ids
        return table

    def per_target(self, values: Sequence[Advantage], dtype: type = np.float32) -> np.ndarray:
        """Gives each target its completion's value, or its own if the completion has an array."""
        pairs = zip(values, self.completions, strict=True)
        return np.concatenate([np.full(len(c.tokens), value, dtype) for value, c in pairs])


def _sequence_lengths(completion: Completion) -> list[int]:
    """Returns the length of each of an episode's `sequences`, without building them."""
    lengths: list[int] = []
    for turn in completion.turns:
        lengths.append((lengths.pop() if turn.extends else -1) + len(turn.context) + turn.length)
    return lengths


class Packer:
    """Fills micro-batches of at most `budget` tokens. A sequence over the budget goes alone."""

    def __init__(self, budget: int) -> None:
        self._budget, self._open = budget, MicroBatch()

    def add(
        self, prompt: Prompt, scored: Iterable[tuple[Completion, Advantage]]
    ) -> Iterator[MicroBatch]:
        """Yields the micro-batches that these completions, each with its advantage, fill."""
        for completion, advantage in scored:
            if self._open.size + self._open.cost(prompt, completion) > self._budget:
                yield from self.flush()
            self._open.add(prompt, completion, advantage)

    def flush(self) -> Iterator[MicroBatch]:
        micro_batch, self._open = self._open, MicroBatch()
        if micro_batch.parts:
            yield micro_batch


def repacked(micro_batches: Iterable[MicroBatch], budget: int) -> list[MicroBatch]:
    """Packs the completions of these micro-batches anew, in order."""
    packer, found = Packer(budget), list[MicroBatch]()
    for micro_batch in micro_batches:
        advantages = iter(micro_batch.advantages)
        for prompt, completions in micro_batch.parts.items():
            found += packer.add(prompt, [(one, next(advantages)) for one in completions])
    return [*found, *packer.flush()]
