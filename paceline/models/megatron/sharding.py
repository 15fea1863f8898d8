"""Gives tensor and sequence parallelism to Transformers' own layers.

A layer is built from a config with fewer heads and MLP units, so it is this rank's shard already.
Comparing its shapes with the whole layer's shows where the ranks must communicate.
"""

from typing import Any

import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from paceline.models.lora.layers import Adapter, add_linear


def connect_shards(layer: nn.Module, whole: nn.Module, config: Any) -> None:
    """Lets each sharded block of a layer, such as its attention, see all tokens and sum its output.

    The other blocks, such as norms and routers, work on this rank's tokens alone.
    """
    for name, block in layer.named_children():
        shapes = {key: one.shape for key, one in whole.get_submodule(name).named_parameters()}
        sharded = {key: one for key, one in block.named_parameters() if one.shape != shapes[key]}
        if sharded and config.sequence_parallel:
            block.register_forward_pre_hook(_gather_tokens, with_kwargs=True)
        for key, weight in sharded.items():
            module = block.get_submodule(path := key.rpartition(".")[0])
            if isinstance(module, nn.Linear) and weight.shape[1:] != shapes[key][1:]:
                block.set_submodule(path, _RowParallelLinear(module, config.sequence_parallel))
            elif isinstance(module, nn.RMSNorm):
                block.set_submodule(path, _NormOverShards(module, shapes[key][0]))


def _gather_tokens(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    gather = tensor_parallel.gather_from_sequence_parallel_region
    if arguments:
        return (gather(arguments[0][0])[None], *arguments[1:]), options
    return arguments, options | {"hidden_states": gather(options["hidden_states"][0])[None]}


class _RowParallelLinear(nn.Module):
    """Sums the ranks' products, and then adds the bias."""

    applies_adapter = True

    def __init__(self, linear: nn.Linear, is_sequence_parallel: bool) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self._sum = tensor_parallel.reduce_from_tensor_model_parallel_region
        if is_sequence_parallel:
            self._sum = tensor_parallel.reduce_scatter_to_sequence_parallel_region

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self, Adapter):  # Its part is summed over the ranks along with the rest.
            product = add_linear(self.delta(x[0]), x[0], self.weight, None)
        else:
            product = F.linear(x[0], self.weight)
        out = self._sum(product)[None]
        return out if self.bias is None else out + self.bias


class _NormOverShards(nn.Module):
    """Is an RMSNorm over all ranks' heads."""

    def __init__(self, norm: Any, width: int) -> None:
        super().__init__()
        self.weight, self._eps, self._width = norm.weight, norm.eps, width

    def forward(self, x: Tensor) -> Tensor:
        squares = x.float().square().sum(-1, keepdim=True)
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares)
        # This sums the gradient over the ranks too, as each uses the total for its own heads.
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)
        return (x * (squares / self._width + self._eps).rsqrt() * self.weight).to(x.dtype)
