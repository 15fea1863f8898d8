"""What one rank of FSDP pays to load a model and to checkpoint it, as ranks are added.

`torch.distributed.checkpoint` saves and loads the same shards beside it. Everything is on the CPU.
"""

import argparse
import contextlib
import os
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from paceline.config import Config
from paceline.models import hf
from paceline.models.saving import save_index
from paceline.models.spec import ModelSpec
from trainer_svc.learners.state_files import STEM
from trainer_svc.workers.learner_worker import LearnerWorker

CPU, MIB = torch.device("cpu"), 1 << 20


def save_model(folder, layers):
    """A mixture of experts, stored as they are published: one tensor for each expert."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_attention_heads": 8}
    config = transformers.Qwen3MoeConfig(
        vocab_size=256, num_hidden_layers=layers, num_experts=32, eos_token_id=1, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.GPT2Tokenizer({"a": 0, "<|endoftext|>": 1}, []).save_pretrained(folder)


@contextlib.contextmanager
def cpu_seconds(row, name):
    dist.barrier()
    began = time.process_time()
    yield
    row[f"{name}, CPU s"] = time.process_time() - began


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def peak_mib(work):
    """The most private memory that `work` adds. Mapped files do not count."""
    thread, seen = threading.Thread(target=work), [private_bytes()]
    thread.start()
    while thread.is_alive():
        seen.append(private_bytes())
        time.sleep(0.005)
    return (max(seen) - seen[0]) / MIB


def measure(rank, ranks, root):
    dist.init_process_group("gloo", f"file://{root}/store-{ranks}", rank=rank, world_size=ranks)
    torch.set_num_threads(1)
    trainer = {"backend": "transformers", "ranks": ranks}
    config = Config(
        model={"name": str(root / "model")}, data={"train": "-"}, reward="math", trainer=trainer
    )
    spec, row = ModelSpec.load(root / "model", config, CPU), {}
    worker = LearnerWorker.build(config, spec, CPU)
    row["Load the model, MiB"] = peak_mib(worker.learner._load)
    row["The same by from_pretrained, MiB"] = peak_mib(lambda: hf.load_model(spec, CPU))

    (folder := root / f"ours-{ranks}").mkdir(exist_ok=True)
    with cpu_seconds(row, "Capture"):
        worker.capture()
    with cpu_seconds(row, "Write and checksum"):
        own = worker.write(str(folder))
    row["Written, MiB"] = sum((folder / name).stat().st_size for name in own[1]) / MIB
    dist.all_gather_object(written := [None] * ranks, own)
    if not rank:
        save_index(folder, {key: file for one, _ in written for key, file in one.items()}, STEM)
    before = psutil.Process().io_counters().read_chars
    with cpu_seconds(row, "Verify"):
        assert not worker.damage(str(folder), {k: v for _, one in written for k, v in one.items()})
    row["Verified, MiB"] = (psutil.Process().io_counters().read_chars - before) / MIB
    with cpu_seconds(row, "Restore"):
        worker.restore(str(folder))

    mesh, blocks = init_device_mesh("cpu", (ranks,)), worker.learner.state()
    state = {b.name: DTensor.from_local(b.values, mesh, [Shard(0)]) for b in blocks if b.shape}
    with cpu_seconds(row, "torch's save, with no checksum"):
        dcp.save(state, checkpoint_id=root / f"dcp-{ranks}")
    with cpu_seconds(row, "torch's load"):
        dcp.load(state, checkpoint_id=root / f"dcp-{ranks}")

    dist.all_reduce(worst := torch.tensor(list(row.values())), dist.ReduceOp.MAX)
    if not rank:
        print(f"Of {ranks} ranks, the one with the most:")
        for name, value in zip(row, worst.tolist(), strict=True):
            print(f"  {name}: {value:.{0 if 'MiB' in name else 2}f}")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=6, help="of 13M parameters each")
    options = parser.parse_args()
    # With a fixed threshold, glibc gives a freed tensor's memory back at once.
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", HF_HUB_DISABLE_PROGRESS_BARS="1")
    with tempfile.TemporaryDirectory() as root:
        save_model(Path(root, "model"), options.layers)
        for ranks in options.ranks:
            torch.multiprocessing.spawn(measure, (ranks, Path(root)), nprocs=ranks)


if __name__ == "__main__":
    main()
