"""Shards a Transformers model over all ranks with FSDP2, layer by layer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint


class Root(nn.Module):
    """FSDP gathers the embedding and the head only during the forward pass of their owner."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[Any], Tensor]) -> Tensor:
        return work(self.model).clone()  # FSDP's hook would not survive on a view.


def layers_of(model: Any) -> list[Any]:
    kinds = model._no_split_modules or ()
    return [module for module in model.modules() if type(module).__name__ in kinds]


def recompute(model: Any) -> None:
    """Transformers' own switch works only in training mode, which would turn dropout on."""
    for layer in layers_of(model):
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def shard(root: Root, dtype: torch.dtype, device: torch.device) -> None:
    """From a model on the host. Its shards are fp32, and are gathered as `dtype`."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for module in *reversed(layers_of(root.model)), root:
        for parameter in module.parameters():
            if not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(device, torch.float32)
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        assert isinstance(module, FSDPModule)
        module.set_gradient_divide_factor(1.0)  # The step divides by its own count.
        module.set_force_sum_reduction_for_comms(True)


def own_rows(whole: Tensor) -> Tensor:
    """This rank's shard of a tensor."""
    each = -(-len(whole) // dist.get_world_size())
    return whole[dist.get_rank() * each :][:each]


def gathered(rows: Tensor, shape: torch.Size) -> Tensor:
    each = -(-shape[0] // dist.get_world_size())
    own, whole = (rows.new_zeros(n * each, *shape[1:]) for n in (1, dist.get_world_size()))
    own[: len(rows)] = rows
    dist.all_gather(list(whole.split(each)), own)
    return whole[: shape[0]]
