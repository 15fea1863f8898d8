"""Tiny models of the families whose layers Megatron borrows, and ranks to run them on."""

import os
import pickle

import torch.distributed as dist

from tests.support.experts import random_mixture
from tests.support.models import DEVICE, random_model, save_tiny_model
from tests.support.project import wait_until

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0}
YARN |= {"original_max_position_embeddings": 64}
SHAPES = {
    "qwen3_moe": {"mlp_only_layers": [0], "attention_bias": True, "tie_word_embeddings": True},
    "gpt_oss": {"head_dim": 16, "rope_parameters": YARN},
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True},
    "minimax_m2": {},
    "deepseek_v3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": {"q_lora_rank": None, "qk_rope_head_dim": 8},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "mlp", "attention", "moe"]}
    | {"num_hidden_layers": 5, "n_groups": 2},
    "qwen3_next": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
}
DENSE = ["qwen3_5"]


def splittable_model(kind, seed=0):
    return (random_model if kind in DENSE else random_mixture)(kind, seed, **SHAPES[kind])


def loaded_names(tensors):
    """Leaves out a vision tower, as a run without images loads the language model alone."""
    return {n.replace("language_model.", ""): t for n, t in tensors if ".visual." not in n}


def save_models(root):
    """Returns each kind's folder."""
    return {kind: save_tiny_model(root / kind, kind, splittable_model(kind)) for kind in SHAPES}


def on_ranks(project, size, function, *arguments):
    """Returns what `function` gives on each of `size` processes, which form one torch group."""
    paths = [project.root / f"rank-{rank}.pickle" for rank in range(size)]
    for rank, path in enumerate(paths):
        job = project.root / "store", rank, size, function, arguments
        path.write_bytes(pickle.dumps((_as_rank, job)))
    ranks = [project.start(path.name, module="tests.support.call") for path in paths]
    wait_until(lambda: any(one.poll() is not None for one in ranks), "a rank to end", 400)
    for one in sorted(ranks, key=lambda one: one.poll() is None):
        one.finish()
    return [pickle.loads(path.read_bytes()) for path in paths]


def _as_rank(store, rank, size, function, arguments):
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL then lets them share one GPU.
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    result = function(*arguments)
    dist.barrier()
    return result
