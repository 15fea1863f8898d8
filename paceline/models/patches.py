"""Holds every change to Transformers' behaviour. All are for Transformers 5.17 to 5.27."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.core_model_loading import revert_weight_conversion


def replace_router(router: Any, forward: Callable[..., Any]) -> None:
    """Overrides a router's `forward`. It can go once routers can score in float32 and replay."""
    router.forward = functools.partial(forward, router)


def recompute_activations(layer: Any) -> None:
    """Checkpoints a layer. It can go once Transformers' own switch works outside training mode,
    which would turn dropout on."""
    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def revert_one_conversion(model: Any, converter: Any, parts: dict[str, Tensor]) -> Any:
    """Undoes one converter alone. It can go once `revert_weight_conversion` takes converters."""
    model._weight_conversions = [converter]
    return revert_weight_conversion(model, parts)
