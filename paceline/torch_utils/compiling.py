"""Compiles functions so that batches of every size share their kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

_INDUCTOR: dict[str, Any] = {"triton.mix_order_reduction": False}
"""That fusion holds for a range of batch sizes, and each new range would stop a run to compile."""


def fused_on_gpu(function: F) -> F:
    """Compiles `function` when its first tensor is on a GPU. A CPU would only wait for gcc.

    Each tensor's first axis may vary. The others are constants, which makes for faster kernels.
    """
    compiled = functools.cache(lambda: torch.compile(function, options=_INDUCTOR))

    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        tensors = [one for one in arguments if torch.is_tensor(one)]
        if not tensors[0].is_cuda or torch.compiler.is_compiling():
            return function(*arguments)
        kernel = compiled()
        for tensor in tensors:
            if tensor.ndim:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return kernel(*arguments)

    return cast(F, wrapper)


def compile_for_any_batch(function: F) -> F:
    """Compiles a model's own code, in which nobody says which axes hold the tokens."""
    from torch.fx.experimental import _config as shapes

    # A dynamic float, such as a norm's epsilon, would be a CPU tensor and need a C++ compiler.
    constant_floats = torch._dynamo.config.patch(specialize_float=True)
    # A first batch of as many tokens as a head is wide must not tie the two sizes together.
    separate_sizes = shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    compiled = torch.compile(function, dynamic=True, options=_INDUCTOR)
    return cast(F, constant_floats(separate_sizes(compiled)))
