"""One of two data-parallel ranks: saves the gradient of a shared batch, then of a one-sided one."""

import os
import sys
from pathlib import Path

import safetensors.torch
import torch.distributed as dist

from refit.transports.collective import prepare_nccl
from tests.support.groups import packs, uneven_groups
from tests.support.models import DEVICE
from tests.trainer.test_learners import build, slot

if __name__ == "__main__":
    model, backend, out, rank = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
    os.environ.pop("NCCL_HOSTID", None)
    prepare_nccl(gpu_is_shared=True, on_loopback=True)
    collective = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(collective, f"file://{out}/store", rank=rank, world_size=2)
    learner, everything = build(model, backend, lr=0), packs(uneven_groups(), 20)
    tokens = sum(len(pack.targets()) for pack in everything)
    for name, own in ("shared", everything[rank::2]), ("alone", everything * rank):
        for pack in own:
            learner.accumulate(pack)
        learner.step(tokens)
        safetensors.torch.save_file(slot(learner, "exp_avg"), out / f"{name}-{rank}")
    os._exit(0)
