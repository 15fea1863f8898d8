"""Runs a mixture of experts' own router with more precise scores, and with its choice forced.

Routers differ in how they weigh experts, but nearly all score with a linear layer and choose with a
top-k. Those two operations are intercepted, so the rest stays as the model's authors wrote it.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline.models.dims import ModelDims

_TOP_K, _TOP_1 = (torch.topk, Tensor.topk), (torch.max, Tensor.max)
_CHOOSE = "route_tokens_to_experts"
"""A block has this method if its router returns scores alone."""


def router_of(block: Any) -> Any:
    """Returns the router that lies beside a module's experts, or None if there is none."""
    children = dict(block.named_children())
    return children.get("gate", children.get("router")) if "experts" in children else None


class Routing(TorchFunctionMode):
    """Takes over the routing of one block of experts. It reads nothing on the host."""

    def __init__(self, block: Any, experts: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.forced: Tensor | None = None
        self.chosen = torch.empty(0)
        """This and `forced` are experts' ids, as [tokens, experts a token]."""
        self._experts, self._dtype = experts, dtype
        self._hidden_dtype, self._top_1_calls = dtype, 0
        router = router_of(block)
        router.forward = functools.partial(self._score, router.forward)
        if hasattr(block, _CHOOSE):
            setattr(block, _CHOOSE, functools.partial(self._run, getattr(block, _CHOOSE)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, torch.addmm):  # A layer with an adapter calls the second.
            args = [None if tensor is None else tensor.to(self._dtype) for tensor in args]
        result = func(*args, **kwargs or {})
        is_choice = func in _TOP_K + _TOP_1 and isinstance(result, tuple) and args[0].ndim == 2
        if self.forced is None or not is_choice:
            return result
        scores, forced = args[0], self.forced
        if func in _TOP_1:  # Such a router picks its experts one after another.
            forced, self._top_1_calls = forced[:, self._top_1_calls, None], self._top_1_calls + 1
        # With fewer scores than experts, this is a choice of groups, which must hold the experts.
        winners = forced // (self._experts // scores.shape[1])
        ids = func(scores.detach().scatter(1, winners, torch.inf), *args[1:], **kwargs or {})[1]
        return type(result)((scores.gather(1, ids.view(len(ids), -1)).view_as(ids), ids))

    @torch.compiler.disable  # Compiled code would be specialised for each layer.
    def _score(self, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._hidden_dtype, self._top_1_calls = hidden.dtype, 0
        return self._run(forward, hidden, *args, **kwargs)

    @torch.compiler.disable
    def _run(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            outputs = step(*args, **kwargs)
        if isinstance(outputs, Tensor):
            return outputs
        self.chosen = _ids(outputs)
        return tuple(t.to(self._hidden_dtype) if _weighs(t, self.chosen) else t for t in outputs)


@torch.no_grad()
def can_take_over(block: Any, dims: ModelDims) -> bool:
    """Tries `Routing` on a copy of the block's router, with random weights and inputs.

    The router must take other tokens' experts when forced to, and its own with their usual weights.
    """
    generator = torch.Generator().manual_seed(0)
    own, other = torch.randn(2, 16, dims.hidden, generator=generator)
    try:
        block = _with_random_router(block, generator)
        usual = _route(block, own)
        routing = Routing(block, dims.experts, torch.float32)
        for hidden in other, own:
            routing.forced = None
            routing.forced = _ids(_route(block, hidden))
            weights = _weights_by_expert(_route(block, own), dims)
            if not torch.equal(
                weights > 0, torch.zeros_like(weights).scatter(1, routing.forced, 1)
            ):
                return False
        return torch.allclose(weights, _weights_by_expert(usual, dims), atol=1e-5)
    except Exception:  # It is some other kind of router.
        return False


def _with_random_router(block: Any, generator: torch.Generator) -> Any:
    others = {id(one): nn.Identity() for one in block.children() if one is not router_of(block)}
    block = copy.deepcopy(block, others).to_empty(device="cpu").float().eval()
    for tensor in itertools.chain(block.parameters(), block.buffers()):
        if tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=generator)
        else:  # A bias or a scale.
            tensor.uniform_(0.9, 1.1, generator=generator)
    return block


def _route(block: Any, hidden: Tensor) -> Any:
    """Calls a router as its block would. A block holds any further arguments under their names."""
    router = router_of(block)
    _, _, *names = inspect.signature(type(router).forward).parameters
    outputs = router(
        hidden, **{name: getattr(block, name) for name in names if hasattr(block, name)}
    )
    if not hasattr(block, _CHOOSE):
        return outputs
    _, *names = inspect.signature(getattr(type(block), _CHOOSE)).parameters
    return getattr(block, _CHOOSE)(*[hidden, outputs][-len(names) :])


def _weights_by_expert(outputs: Any, dims: ModelDims) -> Tensor:
    ids = _ids(outputs)
    weights = [tensor for tensor in outputs if _weighs(tensor, ids)][-1]
    table = torch.zeros(len(ids), dims.experts)
    return table.scatter(1, ids.view(len(ids), dims.num_experts_per_tok), weights)


def _ids(outputs: Any) -> Tensor:
    return next(t for t in outputs if isinstance(t, Tensor) and not t.is_floating_point())


def _weighs(output: Any, ids: Tensor) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point() and output.shape == ids.shape
