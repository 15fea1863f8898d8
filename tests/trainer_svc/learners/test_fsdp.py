"""Whole tensors and FSDP's shards, where the rows do not divide among the ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from trainer_svc.learners.hf import fsdp


def round_trips(rank, path):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for rows in 1, 5:  # With one row, the second rank has none.
        torch.manual_seed(0)
        layer = torch.nn.Linear(3, rows, bias=False)
        whole = layer.weight.detach().clone()
        fully_shard(layer, mesh=mesh)
        local = layer.weight.detach().to_local()
        assert torch.equal(whole[fsdp.block_of("", layer.weight).where], local)
        assert torch.equal(fsdp.full_tensor(local.bfloat16(), layer.weight), whole.bfloat16())
    dist.destroy_process_group()


@pytest.mark.slow
def test_uneven_shards_are_cut_and_gathered_as_fsdp_holds_them(tmp_path):
    torch.multiprocessing.spawn(round_trips, (tmp_path / "store",), nprocs=2)
