"""The trainer's control work and memory as its fleet grows. Needs no GPU.

The trainer is a real process. The replicas are real but for their engine, and share this process.
Each step holds one group a replica and refits every replica over gRPC, the costliest route.
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

import psutil
import tokenizers
import torch
import transformers
import uvloop

from benchmarks import harness
from paceline.launch.child import Tail
from paceline.processes import tied_to_this_process
from paceline.run_folder import RunFolder
from rollout_svc import replica
from rollout_svc.engines import runner
from rollout_svc.engines.base import StepOutput

WARM_UP = 50


class TrivialEngine:
    max_running = 64

    def __init__(self, *_):
        self.requests = []

    def add(self, request):
        self.requests.append(request)

    def cancel(self, samples):
        self.requests.remove(samples[0].request)

    def step(self):
        samples, self.requests = [s for request in self.requests for s in request.samples], []
        tokens, logprobs = [[sample.seed % 2] for sample in samples], [[-0.7]] * len(samples)
        return StepOutput(samples, tokens, logprobs, 1, dict.fromkeys(samples, "length"))

    def drain(self):
        return []

    def update_weights(self, weights):
        pass


def use_engine(engine):
    """For the replicas of this process."""
    runner.make_engine = engine
    torch.set_num_threads(1)


def prepare(work):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=4, num_hidden_layers=1, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(work / "model")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(work / "model")
    (work / "prompts.jsonl").write_text('{"prompt": "a"}\n' * 1000)
    settings = {
        "model": {"name": "./model"},
        "data": {"train": "prompts.jsonl"},
        "reward": f"{Path(__file__).with_name('reward.py')}:parity",
        "scoring": {"workers": 1},
        "grpo": {"group_size": 4},
        "sampling": {"max_new_tokens": 1},
        "refit": {"transport": "grpc"},
    }
    (work / "config.yaml").write_text(json.dumps(settings))
    return work / "config.yaml"


@contextlib.asynccontextmanager
async def running(config, folder, replicas, *overrides):
    """A trainer and its replicas. Yields its process, and a way to wait for a condition."""
    folder.create()
    options = tied_to_this_process({"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""})
    with folder.log("trainer").open("ab") as log:
        command = [*harness.PACELINE, "trainer", config, f"run.dir={folder.root}", *overrides]
        trainer = psutil.Popen(command, stderr=log, stdout=subprocess.DEVNULL, **options)
    tasks = []

    async def until(condition):
        async with asyncio.timeout(3600):
            while not condition():
                assert trainer.poll() is None, folder.log("trainer").read_text()
                assert not any(task.done() and task.exception() for task in tasks), tasks
                await asyncio.sleep(0.02)

    try:
        await until(folder.address.exists)
        for index in range(replicas):
            options = replica.Options(folder.address.read_text().strip(), f"replica-{index}")
            home = Path(tempfile.mkdtemp(dir=config.parent))
            one = replica.Replica(options, torch.device("cpu"), home)
            tasks.append(asyncio.create_task(one.run()))
        yield trainer, until
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(psutil.NoSuchProcess):
            trainer.kill()


async def measure(config, replicas, steps):
    folder = RunFolder(config.parent / f"run-{replicas}")
    overrides = "grpo.steps=1000000", f"grpo.prompts_per_step={replicas}"
    rows, whole = Tail(folder.metrics), 0

    async def mark(step):
        """Once that many steps have run on the whole fleet: steps, event-loop CPU, and memory."""

        def reached():
            nonlocal whole
            new = map(json.loads, rows.read().splitlines())
            whole += sum(row["fleet/replicas"] == replicas for row in new)
            return whole >= step

        await until(reached)
        loop = next(thread for thread in trainer.threads() if thread.id == trainer.pid)
        return whole, loop.user_time + loop.system_time, trainer.memory_info().rss / 2**20

    async with running(config, folder, replicas, *overrides) as (trainer, until):
        marks = [await mark(WARM_UP + steps * part // 4) for part in range(5)]
    (first, before, _), (last, after, _) = marks[0], marks[-1]
    cost = 1000 * (after - before) / ((last - first) * replicas)
    memory = ", ".join(f"{mib:.1f}" for *_, mib in marks)
    print(f"{replicas:>3} replicas: {cost:.2f} ms a group; MiB over {last - first} steps: {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    use_engine(TrivialEngine)
    with tempfile.TemporaryDirectory() as work:
        config = prepare(Path(work))
        for replicas in options.replicas:
            uvloop.run(measure(config, replicas, options.steps))


if __name__ == "__main__":
    main()
