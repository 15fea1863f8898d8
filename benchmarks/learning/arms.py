"""Lists the arms that are compared, and writes the config that each run reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.learning import workload
from benchmarks.learning.problems import Problem

REWARD = f"{Path(__file__).with_name('reward.py')}:right_answer"


@dataclass(frozen=True)
class Arm:
    """Says how one way of training differs from the shared config."""

    label: str
    overrides: tuple[str, ...] = ()
    lr_factor: float = 1


PEER = "trl"
_VLLM = "rollout.engine=vllm", "model.dtype=bfloat16"  # FP8 refuses a CPU's default, fp32.
ARMS = {
    PEER: Arm("TRL"),
    "lag-0": Arm("max_lag 0", ("grpo.max_lag=0",)),
    "lag-1": Arm("max_lag 1", ("grpo.max_lag=1",)),
    "lag-4": Arm("max_lag 4", ("grpo.max_lag=4",)),
    "lora": Arm("LoRA", ("lora.rank=32",), lr_factor=10),
    "vllm": Arm("vLLM", _VLLM),
    "fp8": Arm("vLLM in FP8", (*_VLLM, "rollout.quantization=fp8")),
}


def write_config(folder: Path, model: Path, arm: Arm, seed: int, steps: int, lr: float) -> Path:
    """Writes a run's prompts and settings. Every arm gets the same prompts, in the same order."""
    steps += workload.COOL_DOWN
    count = steps * workload.PROMPTS
    problems = workload.TASK.sample(count, f"GRPO {seed}", workload.HELD_OUT_PROMPTS)
    config: dict[str, Any] = {
        "model": {"name": str(model), "max_length": workload.MAX_LENGTH},
        "data": {
            "train": _write_rows(folder / "train.jsonl", problems),
            "eval": _write_rows(folder / "eval.jsonl", workload.HELD_OUT),
            "shuffle": False,
        },
        "reward": REWARD,
        "scoring": {"workers": 2 if workload.ON_GPU else 1},
        "grpo": {
            "steps": steps,
            "prompts_per_step": workload.PROMPTS,
            "group_size": workload.GROUP,
        },
        "sampling": {"max_new_tokens": workload.MAX_NEW_TOKENS},
        "eval": {"every": workload.EVAL_EVERY, "samples": workload.EVAL_SAMPLES},
        "trainer": {"lr": lr * arm.lr_factor, "micro_batch_tokens": 16384},
        "rollout": {"engine": "transformers", "kv_cache_gib": 3 if workload.ON_GPU else 0.05},
        "run": {"dir": str(folder / "run"), "seed": seed, "checkpoint_every": 0},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def _write_rows(path: Path, problems: list[Problem]) -> str:
    path.write_text("".join(f"{json.dumps(problem.row())}\n" for problem in problems))
    return str(path)
