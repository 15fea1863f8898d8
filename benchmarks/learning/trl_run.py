"""Runs TRL's GRPOTrainer with colocated vLLM, on the settings of a Paceline config.

It leaves its metrics and its final model where Paceline would.
"""

import functools
import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import torch
import transformers
import trl
from trl.generation import vllm_generation

from benchmarks.learning import workload
from benchmarks.learning.reward import right_answer
from benchmarks.trl_peer import LIKE_PACELINE
from paceline.config import Config, load_config
from paceline.models.memory import GIB
from paceline.run_folder import RunFolder, read_jsonl
from paceline.torch_utils.devices import synchronize

MICRO_BATCH = 128 if workload.ON_GPU else 16


class Meter(transformers.TrainerCallback):
    """Writes a row of metrics for each step, and evaluates while the clock is stopped."""

    def __init__(self, trainer: trl.GRPOTrainer, folder: RunFolder, row: dict[str, float]) -> None:
        """The reward function fills `row` during each step."""
        self.trainer, self.folder, self.row = trainer, folder, row

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._finish_step(0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        synchronize(torch.device(workload.DEVICE))
        self.row["time/step"] = time.monotonic() - self.began
        self._finish_step(state.global_step)

    def _finish_step(self, step: int) -> None:
        scores = {} if step % workload.EVAL_EVERY else {"eval/reward": self._evaluate()}
        with self.folder.metrics.open("a") as file:
            print(json.dumps({"step": step, **self.row, **scores}), file=file)
        self.began = time.monotonic()

    def _evaluate(self) -> float:
        """Samples with TRL's own engine. The next step syncs the weights again, on the clock."""
        tokenizer, engine = self.trainer.processing_class, self.trainer.vllm_generation
        problems = workload.HELD_OUT * workload.EVAL_SAMPLES
        prompts = tokenizer([problem.prompt for problem in problems]).input_ids
        engine.sync_weights()
        completions = engine.generate(prompts, images=None, num_generations=1)[1]
        texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
        return fmean(right_answer(texts, [problem.answer for problem in problems]))


def settings(config: Config) -> trl.GRPOConfig:
    completions = config.grpo.prompts_per_step * config.grpo.group_size
    return trl.GRPOConfig(
        output_dir=str(config.run.dir),
        seed=config.run.seed,
        max_steps=config.grpo.steps,
        shuffle_dataset=config.data.shuffle,
        num_generations=config.grpo.group_size,
        max_completion_length=config.sampling.max_new_tokens,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=completions // MICRO_BATCH,
        # As in Paceline: fused AdamW at a constant rate.
        optim="adamw_torch_fused",
        learning_rate=config.trainer.lr,
        lr_scheduler_type="constant",
        weight_decay=config.trainer.weight_decay,
        max_grad_norm=config.trainer.max_grad_norm,
        vllm_gpu_memory_utilization=0.05,
        vllm_max_model_length=config.model.max_length,
        # It is on-policy, so it can spare the correction's forward pass.
        vllm_importance_sampling_correction=False,
        generation_kwargs={"detokenize": False},  # TRL reads only the token ids.
        **LIKE_PACELINE,
    )


def main(config: Config) -> None:
    folder, row = RunFolder(config.run.dir), dict[str, float]()
    folder.create()

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        rewards = right_answer(**columns)
        row.update({"reward/mean": fmean(rewards)})
        row.update({"tokens/completion": sum(map(len, completion_ids))})
        return rewards

    # Left to itself, vLLM would size its cache from what all programs on the GPU have in use.
    cache = int((config.rollout.kv_cache_gib or 0) * GIB)
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, kv_cache_memory_bytes=cache)
    trainer = trl.GRPOTrainer(
        model=config.model.name,
        args=settings(config),
        train_dataset=datasets.Dataset.from_list(list(read_jsonl(Path(str(config.data.train))))),
        reward_funcs=reward,
    )
    trainer.add_callback(Meter(trainer, folder, row))
    trainer.train()
    trainer.model.save_pretrained(folder.model)


if __name__ == "__main__":
    main(load_config(Path(sys.argv[1]), sys.argv[2:]))
