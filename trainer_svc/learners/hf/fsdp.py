"""Shards a Transformers model over all ranks with FSDP2, layer by layer."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from paceline.models.blocks import Block
from paceline.models.moe import Routers
from trainer_svc.learners.logprobs import TargetLogprobs


class Root(nn.Module):
    """Owns the model, as FSDP gathers the embedding and head only in their owner's `forward`."""

    def __init__(self, model: Any, routers: Routers) -> None:
        super().__init__()
        self.model, self.routers = model, routers

    def forward(self, work: Callable[[Any, Routers], TargetLogprobs]) -> TargetLogprobs:
        """Calls `work`, which must return no views: FSDP's hook would not survive on them."""
        return work(self.model, self.routers)


def layers_of(model: Any) -> list[Any]:
    kinds = model._no_split_modules or ()
    return [module for module in model.modules() if type(module).__name__ in kinds]


def shard(root: Root, dtype: torch.dtype, device: torch.device) -> None:
    """Shards a model that has no memory yet. Trained shards are fp32, and gathered as `dtype`."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for module in *reversed(layers_of(root.model)), root:
        for parameter in module.parameters():
            if parameter.requires_grad and not isinstance(parameter, DTensor):
                parameter.data = parameter.data.float()
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            reshard_after_forward=True,
            shard_placement_fn=_placement,
        )
        assert isinstance(module, FSDPModule)
        module.set_gradient_divide_factor(1.0)  # The step divides by its own count.
        module.set_force_sum_reduction_for_comms(True)


def _placement(parameter: Tensor) -> Shard:
    """Splits within each expert if the experts do not divide, or most ranks could hold padding."""
    ranks = dist.get_world_size()
    is_uneven = parameter.ndim == 3 and len(parameter) % ranks > 0
    return Shard(int(is_uneven and parameter.shape[1] % ranks == 0))


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def block_of(name: str, like: Tensor, values: Tensor | None = None) -> Block:
    """Returns this rank's part of a tensor that may be sharded, or `values` in its place."""
    start = [0] * like.ndim
    if isinstance(like, DTensor):
        size = like.shape[axis := cast(Shard, like.placements[0]).dim]
        start[axis] = min(dist.get_rank() * -(-size // dist.get_world_size()), size)
    own = local(like.detach()) if values is None else values
    return Block(name, tuple(like.shape), tuple(start), own)


def full_tensor(own: Tensor, like: DTensor) -> Tensor:
    """Gathers the ranks' parts of a tensor that is sharded as `like` is."""
    return DTensor.from_local(
        own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    ).full_tensor()
