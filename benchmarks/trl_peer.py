"""TRL's GRPOTrainer with colocated vLLM on the headline workload. `headline` runs this."""

import itertools
import json
import sys
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

from benchmarks import workload
from benchmarks.reward import parity

WARM_UP = 1  # It is synchronous and compiles nothing, so its second step is like any other.

LIKE_PACELINE = {
    "model_init_kwargs": {"dtype": "float32"},
    "bf16": workload.ON_GPU,
    "gradient_checkpointing": False,
    "use_cpu": not workload.ON_GPU,
    "use_vllm": True,
    "vllm_mode": "colocate",
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
"""TRL then has fp32 master weights, bf16 compute, no recomputation and vLLM beside it."""


class Meter(transformers.TrainerCallback):
    def __init__(self):
        self.tokens, self.marks = 0, []

    def reward(self, completion_ids, **columns):
        self.tokens += sum(map(len, completion_ids))
        return parity(completion_ids)

    def on_step_end(self, *args, **kwargs):
        if workload.ON_GPU:
            torch.cuda.synchronize()
        self.marks.append((time.monotonic(), self.tokens))
        elapsed = self.marks[-1][0] - self.marks[0][0]
        print(f"TRL step {len(self.marks)}: {elapsed:.1f} s, {self.tokens} tokens")


def main(work, steps, micro_batch):
    settings = trl.GRPOConfig(
        output_dir=str(work / "trl"),
        max_steps=WARM_UP + steps,
        learning_rate=workload.LR,
        num_generations=workload.GROUP,
        max_completion_length=workload.MAX_NEW_TOKENS,
        generation_kwargs={"stop_token_ids": workload.STOP_IDS},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.PROMPTS * workload.GROUP // micro_batch,
        vllm_gpu_memory_utilization=0.15,
        vllm_max_model_length=workload.MAX_LENGTH,
        **LIKE_PACELINE,
    )
    rows = [json.loads(line) for line in (work / "prompts.jsonl").read_text().splitlines()]
    meter = Meter()
    trl.GRPOTrainer(
        model=str(work / "model"),
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        reward_funcs=meter.reward,
        callbacks=[meter],
    ).train()
    pairs = itertools.pairwise(meter.marks[WARM_UP - 1 :])
    found = [(after - before, ended - began) for (began, before), (ended, after) in pairs]
    (work / "trl.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
