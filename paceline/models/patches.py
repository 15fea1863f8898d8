"""Holds every change to Transformers' behaviour. All are for Transformers 5.17 to 5.27."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import GradientCheckpointingLayer


def replace_router(router: Any, forward: Callable[..., Any]) -> None:
    """Overrides a router's `forward`. It can go once routers can score in float32 and replay."""
    router.forward = functools.partial(forward, router)


def recompute_activations(layer: Any) -> None:
    """Checkpoints a layer. It can go once Transformers' own switch works outside training mode,
    which would turn dropout on."""
    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


@contextlib.contextmanager
def compiled_layers(model: Any) -> Iterator[None]:
    """Compiles each layer's `forward` for a while, once for all layers of a class. It can go once
    Transformers can compile its repeated layers for some calls and not for others."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = torch.compile(layer.forward, dynamic=True)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def revert_one_conversion(model: Any, converter: Any, parts: dict[str, Tensor]) -> Any:
    """Undoes one converter alone. It can go once `revert_weight_conversion` takes converters."""
    model._weight_conversions = [converter]
    return revert_weight_conversion(model, parts)
