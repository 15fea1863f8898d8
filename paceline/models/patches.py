"""Holds every change to Transformers' behaviour. All are for Transformers 5.17 to 5.27."""

import contextlib
import functools
import importlib.util
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import GradientCheckpointingLayer

from paceline.kernels.selective_scan import selective_scan
from paceline.torch_utils.compiling import compile_for_any_batch
from paceline.torch_utils.views import joined

Replacements = dict[tuple[nn.Module, str], Any]
"""New values, by the module and the name of the attribute that each replaces."""

_SIBLING_PROJECTIONS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_WRAPPING = threading.Lock()
_wrapped: set[tuple[str, str]] = set()


def recompute_activations(
    layer: Any, contexts: Callable[[], tuple[Any, Any]], is_on: Callable[[], bool] = lambda: True
) -> None:
    """Checkpoints a layer. It can go once Transformers' own switch works outside training mode,
    which would turn dropout on."""
    plain = layer.forward
    checkpointed = functools.partial(checkpoint, plain, use_reentrant=False, context_fn=contexts)
    layer.forward = lambda *given, **named: (checkpointed if is_on() else plain)(*given, **named)


def wrap_function(model: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Wraps a function in each modeling file that a model uses, once for the whole process.

    It can go once recurrent layers have a registry of implementations, as attention has.
    """
    with _WRAPPING:
        for file in {type(module).__module__ for module in model.modules()}:
            if (file, name) not in _wrapped and (original := vars(sys.modules[file]).get(name)):
                setattr(sys.modules[file], name, wrap(original))
                _wrapped.add((file, name))


def speed_up_selective_scan(model: Any) -> None:
    """Replaces the first Mamba's plain scan. It can go once its backward pass is linear."""

    def wrap(original: Any) -> Any:
        has_kernels = importlib.util.find_spec("mamba_ssm")

        @functools.wraps(original, updated=())
        def scan(x: Tensor, *rest: Any, **options: Any) -> Any:
            return (original if has_kernels and x.is_cuda else selective_scan)(x, *rest, **options)

        return scan

    wrap_function(model, "mamba_selective_scan", wrap)


def skip_padding_check(decoder: Any) -> None:
    """Keeps GPT-2 and its like from reading input ids on the host, which no CUDA graph can hold.

    It can go once they no longer look for padding there. A flat batch has none.
    """
    decoder.warn_if_padding_and_no_attention_mask = lambda *_: None


@contextlib.contextmanager
def replaced(replacements: Replacements) -> Iterator[None]:
    """Replaces modules' attributes for a while, such as while a CUDA graph is captured."""
    with contextlib.ExitStack() as stack:
        for (module, name), value in replacements.items():
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def compiled_layers(model: Any) -> Replacements:
    """Returns a compiled `forward` for each layer. All layers of a class share their kernels.

    It can go once Transformers compiles its repeated layers, and for some calls alone.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    return _compiled(layers)


def compiled_ends(decoder: Any) -> Replacements:
    """Returns a compiled `forward` for the rotary embedding and the last norm. Each is ten tiny
    kernels, which count only in a decode step."""
    ends = [one for name, one in decoder.named_children() if name in ("rotary_emb", "norm")]
    return _compiled(ends)


def _compiled(modules: list[Any]) -> Replacements:
    return {(module, "forward"): compile_for_any_batch(module.forward) for module in modules}


def merged_projections(model: Any, kind: "type[MergedLinear] | None" = None) -> Replacements:
    """Returns stand-ins for the projections of one input, which share one matrix product.

    Their weights move into one tensor. It can go once Transformers merges them itself.
    """
    replacements: Replacements = {}
    kind = kind or MergedLinear
    for module, names in itertools.product(model.modules(), _SIBLING_PROJECTIONS):
        linears = [getattr(module, name, None) for name in names]
        if kind.takes({type(linear) for linear in linears}) and _are_alike(linears):
            merged = kind(linears)
            replacements |= {(module, name): _Part(merged, n) for n, name in enumerate(names)}
    return replacements


def _are_alike(linears: list[Any]) -> bool:
    return len({(one.weight.dtype, one.in_features, one.bias is None) for one in linears}) == 1


class MergedLinear(nn.Module):
    """Computes several projections of one input when the first is asked for."""

    def __init__(self, linears: list[Any]) -> None:
        super().__init__()
        self._sizes = [linear.out_features for linear in linears]
        self._outputs: dict[int, Tensor] = {}
        self.weight = self._merge([linear.weight for linear in linears])
        self.bias = None if linears[0].bias is None else self._merge([one.bias for one in linears])

    @staticmethod
    def takes(classes: set[type]) -> bool:
        return classes == {nn.Linear}

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight, self.bias)

    def part(self, index: int, hidden: Tensor) -> Tensor:
        if not self._outputs:
            self._outputs.update(enumerate(self.forward(hidden).split(self._sizes, -1)))
        return self._outputs.pop(index)

    def _merge(self, parameters: list[Tensor]) -> nn.Parameter:
        """Makes the parameters views of one tensor, so that a refit of them reaches it too."""
        merged = joined(parameters)
        for parameter, view in zip(parameters, merged.split(self._sizes), strict=True):
            parameter.data = view
        return nn.Parameter(merged, requires_grad=False)


class _Part(nn.Module):
    """One projection of a `MergedLinear`. torch.compile would treat each closure as new code."""

    def __init__(self, merged: MergedLinear, index: int) -> None:
        super().__init__()
        self.merged, self._index = merged, index

    def forward(self, hidden: Tensor) -> Tensor:
        return self.merged.part(self._index, hidden)


def revert_one_conversion(model: Any, converter: Any, parts: dict[str, Tensor]) -> Any:
    """Undoes one converter alone. It can go once `revert_weight_conversion` takes converters."""
    model._weight_conversions = [converter]
    return revert_weight_conversion(model, parts)
