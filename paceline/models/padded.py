"""Runs a model on padded batches, as its authors wrote it: the slow path, for any architecture."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from paceline.models.head import decoder_of
from paceline.models.validate import rope_switch

_CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params", "state"


def batches(lengths: Sequence[int], budget: int, pads: bool) -> list[list[int]]:
    """Groups sequences, by index, into batches of at most `budget` tokens with their padding.

    A longer sequence goes alone. Unless `pads` is set, a batch has sequences of one length.
    """
    found: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[found[-1][0]] if found else 0
        if found and (len(found[-1]) + 1) * width <= budget and (pads or lengths[index] == width):
            found[-1].append(index)
        else:
            found.append([index])
    return found


def forward(model: Any, sequences: list[Tensor], with_head: bool) -> Tensor:
    """Returns [sequences, longest, ...] of logits or hidden states. As the padding follows each
    sequence, a causal model needs no mask for it."""
    part = model if with_head else decoder_of(model)
    return part(input_ids=pad_sequence(sequences, batch_first=True), use_cache=False)[0]


class PaddedDecoder:
    """Decodes a fixed batch of sequences, padded on the left, with the model's own cache."""

    def __init__(self, model: Any, sequences: list[list[int]], uses_cache: bool) -> None:
        self._model, self._takes = model, inspect.signature(model.forward).parameters
        rows = [torch.tensor(tokens) for tokens in sequences]
        self._is_padded = len({len(tokens) for tokens in sequences}) > 1
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        self._tokens = tokens.to(model.device)
        self._uses_cache, self._cache = uses_cache, dict[str, Any]()
        self._rope_switch = rope_switch(model.config.get_text_config().to_dict())

    @property
    def width(self) -> int:
        return self._tokens.shape[1]

    def append(self, tokens: list[int]) -> None:
        """Adds a token to each sequence. One that has ended gets -1."""
        self._tokens = torch.cat([self._tokens, self._tokens.new_tensor(tokens)[:, None]], 1)

    def next_logits(self) -> Tensor:
        """Returns [sequences, vocabulary]. Exactly one `append` must come between two calls."""
        if self.width - 1 == self._rope_switch:  # Every cached key has the other frequencies.
            self._cache = {}
        mask, new = (self._tokens >= 0).long(), slice(-1 if self._cache else 0, None)
        options: dict[str, Any] = {"logits_to_keep": 1}
        if self._is_padded:
            options |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - mask)[:, new]}
        options = {name: value for name, value in options.items() if name in self._takes}
        tokens = self._tokens[:, new].clamp(min=0)
        out = self._model(tokens, use_cache=self._uses_cache, **options, **self._cache)
        if self._uses_cache:
            names = [name for name in _CACHE_ARGUMENTS if name in out and name in self._takes]
            self._cache = {name: out[name] for name in names[:1]}
        return out.logits[:, -1]
