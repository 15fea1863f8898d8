"""Splits a Transformers model into its decoder and its head, so that logits come in chunks."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel


def decoder_of(model: Any) -> Any:
    """Returns the part of a model that turns text tokens into hidden states."""
    backbone = next((c for c in model.children() if isinstance(c, PreTrainedModel)), None)
    return backbone.get_decoder() if backbone else model.base_model


def logits_of(model: Any, hidden: Tensor) -> Tensor:
    """Turns [tokens, hidden] into logits, with whatever bias, scale or cap the model has.

    Those are written in the model's own `forward`, which runs here with its decoder skipped.
    """
    unread = torch.empty(1, len(hidden), dtype=torch.long, device=hidden.device)
    shell = _with_decoder_output(model, _DecoderOutput([hidden[None]]))
    return shell(input_ids=unread).logits[0]


class _DecoderOutput(tuple[Tensor]):
    """Has the hidden states where any model looks for them, and None for all else."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def _with_decoder_output(model: Any, output: _DecoderOutput) -> Any:
    """Returns a shallow copy of a model, in which each model inside it just returns `output`."""
    shell = copy.copy(model)
    shell._modules = dict(model._modules)
    for name, child in model.named_children():
        if isinstance(child, PreTrainedModel):
            shell._modules[name] = inner = _with_decoder_output(child, output)
            inner.forward = lambda *_, **__: output
    return shell
