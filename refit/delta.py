"""Encodes lossless sparse deltas, as an optimizer step changes only a few percent of bf16 weights.

The flat bytes are read as 16-bit words, bucket by bucket, and each bucket in blocks of 255 words.
So the deltas of several shards join into that of the whole. A bucket is encoded as:

    one byte a block     how many of its words changed
    one byte a change    the word's index in its block
    two bytes a change   the word's new value
"""

import torch
from torch import Tensor

BLOCK = 255


def encode(base: Tensor, new: Tensor, bucket_size: int, limit: int) -> Tensor | None:
    """Returns the delta from `base` to `new`, or None if it would be over `limit` bytes."""
    parts, size = [], 0
    for old_words, words in zip(_words(base, bucket_size), _words(new, bucket_size), strict=True):
        changed, blocks = old_words != words, _blocks(words)
        count = int(changed.count_nonzero())
        size += blocks + 3 * count
        if size > limit:
            return None
        indices = changed.nonzero_static(size=count).squeeze(1)
        edges = torch.searchsorted(indices, torch.arange(blocks + 1, device=new.device) * BLOCK)
        parts += [edges.diff().byte(), (indices % BLOCK).byte(), words[indices].view(torch.uint8)]
    return torch.cat(parts)


def apply(flat: Tensor, delta: Tensor, bucket_size: int) -> None:
    """Turns the base in `flat` into the new version. A damaged delta never writes outside it."""
    for words in _words(flat, bucket_size):
        counts, delta = delta[: _blocks(words)].long(), delta[_blocks(words) :]
        count = int(counts.sum())
        if len(counts) < _blocks(words) or len(delta) < 3 * count:
            raise ValueError("the delta is cut short")
        offsets, values, delta = delta[:count], delta[count : 3 * count], delta[3 * count :]
        indices = torch.repeat_interleave(counts, output_size=count) * BLOCK + offsets
        if count:
            # The clone aligns the values to two bytes.
            words[indices.clamp_(max=len(words) - 1)] = values.clone().view(torch.int16)


def _words(flat: Tensor, bucket_size: int) -> tuple[Tensor, ...]:
    return flat.view(torch.int16).split(bucket_size // 2)


def _blocks(words: Tensor) -> int:
    return -(-len(words) // BLOCK)
