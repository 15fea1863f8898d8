"""Joins tensors without a copy, where they allow it."""

import itertools

import torch
from torch import Tensor


def joined(tensors: list[Tensor]) -> Tensor:
    """Returns `torch.cat(tensors)`, as a view if they lie one after another in one storage."""
    first = tensors[0].detach()
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    if len(storages) == 1 and all(tensor.is_contiguous() for tensor in tensors):
        pairs = itertools.pairwise(tensors)
        if all(one.data_ptr() + one.nbytes == following.data_ptr() for one, following in pairs):
            return first.as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())
    return torch.cat(tensors)
