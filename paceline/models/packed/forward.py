"""Makes a Transformers model take flat batches, and runs it on one."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from paceline.kernels.experts import can_run, run_experts
from paceline.models import patches
from paceline.models.head import decoder_of
from paceline.models.packed import mixers
from paceline.models.packed.batch import FORWARD_CONTEXT, Batch, ForwardContext, forward_context
from paceline.models.vision import MultiModalInputs


def pack(model: Any) -> None:
    """Routes a model's attention and recurrent layers to the batch that `hidden_states` gets.

    Whether the result is right for this architecture is for `paceline.models.probe` to say.
    """
    decoder = decoder_of(model)
    decoder.config._attn_implementation = "paceline"
    if decoder.config._experts_implementation in ("grouped_mm", "auto"):
        decoder.config._experts_implementation = "paceline"
    patches.skip_padding_check(decoder)
    route_recurrent_layers(model)


def compile_for_training(model: Any) -> None:
    """Makes a model's packed passes run compiled layers."""

    def forward(plain: Any, compiled: Any, *arguments: Any, **options: Any) -> Any:
        return (compiled if FORWARD_CONTEXT.get() else plain)(*arguments, **options)

    for (layer, _), compiled in patches.compiled_layers(decoder_of(model)).items():
        layer.forward = functools.partial(forward, layer.forward, compiled)


def route_recurrent_layers(model: Any) -> None:
    for name, stand_in in mixers.RECURRENT.items():
        patches.wrap_function(model, name, functools.partial(_while_packed, stand_in))


def hidden_states(
    model: Any,
    tokens: Tensor,
    positions: Tensor,
    batch: Batch,
    multimodal_inputs: MultiModalInputs | None = None,
) -> Tensor:
    """Runs a packed model on a flat batch, and returns [tokens, hidden]."""
    inputs, context = (
        {"input_ids": tokens[None], "position_ids": positions[None]},
        ForwardContext(batch),
    )
    if multimodal_inputs:
        inputs = multimodal_inputs.inputs(model, tokens, positions)
        spans = multimodal_inputs.bidirectional_spans
        context = ForwardContext(batch, spans, multimodal_inputs.only_in_windows)
    with forward_context(context):
        return decoder_of(model)(**inputs, use_cache=False)[0][0]


def recomputation_contexts() -> tuple[Any, Any]:
    """Gives a layer that is recomputed in the backward pass the batch of its forward pass."""
    return contextlib.nullcontext(), forward_context(FORWARD_CONTEXT.get())


def _while_packed(stand_in: Callable[..., Any], original: Any = None) -> Callable[..., Any]:
    @torch.compiler.disable  # Compiled code would be specialised for each batch and layer.
    def dispatch(*arguments: Any, **options: Any) -> Any:
        if context := FORWARD_CONTEXT.get():
            return stand_in(context, *arguments, **options)
        # Once fla is installed, Transformers 5.17 would give it the CPU's tensors too.
        function = original if arguments[0].is_cuda else inspect.unwrap(original)
        return function(*arguments, **options)

    return dispatch


@torch.compiler.disable  # Its parts are compiled apart, once for all layers.
def _experts(experts: Any, *routed: Tensor) -> Tensor:
    if can_run(experts):
        return run_experts(experts, *routed)
    return ExpertsInterface()["grouped_mm"](experts, *routed)


transformers.AttentionInterface.register("paceline", _while_packed(mixers.attention))
ExpertsInterface.register("paceline", _experts)
