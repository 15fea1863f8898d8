"""Whole runs of several workloads, with each engine, and how far each is from the roofline."""

import argparse
import json
import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from benchmarks import harness, workload
from paceline.models.dims import ModelDims
from paceline.run_folder import RunFolder

PROMPT_LENGTH = 100


def _model(kind: str, *sizes: int, **settings: Any) -> Any:
    """Returns a config from its hidden size, layers, heads, KV heads, MLP width and vocabulary."""
    if not workload.ON_GPU:
        sizes = 128, 2, 4, 2, 96, workload.MODEL.vocab_size
    names = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    settings |= zip((*names, "intermediate_size", "vocab_size"), sizes, strict=True)
    return transformers.AutoConfig.for_model(kind, eos_token_id=2, **settings)


def _with_tower(kind: str, text: Any) -> Any:
    """Returns an image-text model's config. Text never reaches its tower, so that has one block."""
    tower = {"depth": 1, "out_hidden_size": text.hidden_size}
    parts = {"text_config": text.to_dict(), "vision_config": tower}
    return transformers.AutoConfig.for_model(kind, tie_word_embeddings=True, **parts)


_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_DELTA_NET = {"linear_num_value_heads": 16, "full_attention_interval": 4 if workload.ON_GPU else 2}
_DELTA_NET |= {"tie_word_embeddings": True}
MODELS = {
    "1.5b": workload.MODEL,
    "7b": _model("qwen2", 3584, 28, 28, 4, 18944, 152064),
    "14b": _model("qwen2", 5120, 48, 40, 8, 13824, 152064),
    "moe": _model("qwen3_moe", 2048, 8, 32, 4, 6144, 151936, head_dim=128, **_EXPERTS),
    "gemma": _model("gemma3_text", 1152, 26, 4, 1, 6912, 262144, sliding_window=512),
    # Qwen3.5 is published with a tower, and vLLM knows it only so.
    "qwen3.5": _with_tower(
        "qwen3_5", _model("qwen3_5_text", 2048, 24, 8, 2, 6144, 248320, **_DELTA_NET)
    ),
}


@dataclass(frozen=True)
class Workload:
    model: str
    prompts: int
    mean_length: int
    max_new_tokens: int
    max_lag: int = 1
    backend: str = "auto"
    lora_rank: int | None = None

    def prepare(self, options: argparse.Namespace) -> Path:
        """Writes the model, the prompts and Paceline's config. Returns the config's path."""
        work, model = options.work.absolute() / f"suite-{self.model}", MODELS[self.model]
        workload.write_inputs(options, work, model)
        sizes = self.prompts, self.mean_length, self.max_new_tokens
        prompts, mean_length, max_new_tokens = sizes if workload.ON_GPU else (2, 8, 16)
        stop_ids = list(range(2, model.get_text_config().vocab_size, mean_length))
        config = {
            "model": {"name": "./model", "max_length": max_new_tokens + 512},
            "data": {"train": "prompts.jsonl"},
            "reward": workload.REWARD,
            "grpo": {"prompts_per_step": prompts, "max_lag": self.max_lag},
            "sampling": {"max_new_tokens": max_new_tokens, "stop_token_ids": stop_ids},
            "trainer": {"backend": self.backend, "lr": workload.LR},
            "lora": {"rank": self.lora_rank},
            "run": {"checkpoint_every": 0},
        }
        (work / "config.yaml").write_text(json.dumps(config))
        return work / "config.yaml"

    def operations(self, tokens: int) -> float:
        """Returns the operations to sample and train on this many tokens."""
        passes, shape = 3 if self.lora_rank else 4, ModelDims.of(MODELS[self.model].to_dict())
        return passes * workload.operations(tokens, PROMPT_LENGTH + self.mean_length, shape)


WORKLOADS = {
    "headline": Workload("1.5b", 32, 256, 2048, max_lag=4),
    "on-policy": Workload("1.5b", 32, 256, 2048, max_lag=0),
    "transformers-learner": Workload("1.5b", 32, 256, 2048, max_lag=4, backend="transformers"),
    "long": Workload("1.5b", 16, 2048, 12288),
    "lora-7b": Workload("7b", 16, 256, 1024, lora_rank=32),
    "lora-14b": Workload("14b", 8, 256, 1024, lora_rank=32),
    "moe": Workload("moe", 32, 256, 1024),
    "gemma": Workload("gemma", 32, 256, 2048, max_lag=4),
    "qwen3.5": Workload("qwen3.5", 32, 256, 2048, max_lag=4),
}


def measure(name: str, engine: str, options: argparse.Namespace, ceilings: harness.Ceilings) -> str:
    """Trains a workload, and describes its steps. Those in which sampling is ahead are left out."""
    chosen, memory = WORKLOADS[name], dict[str, float]()
    warm_up, cool_down = chosen.max_lag + 1, math.ceil(chosen.max_lag / 2)
    settings = f"grpo.steps={warm_up + options.steps + cool_down}", f"rollout.engine={engine}"
    config, began = chosen.prepare(options), time.time()
    with harness.peak_gpu_gib(memory):
        rows = harness.train(config, f"{name}-{engine}", *settings, *options.overrides)
    rows = rows[warm_up : warm_up + options.steps]
    tokens, prompt_tokens, seconds, waited = (
        sum(row[key] for row in rows)
        for key in ("tokens/completion", "tokens/prompt", "time/step", "time/exposed_generation")
    )
    floor = ceilings.floor(chosen.operations(tokens + prompt_tokens))
    refit, pause, mismatch = (
        statistics.median(row.get(key, math.nan) for row in rows)
        for key in ("time/refit", "time/refit_pause", "mismatch/token_mult_prob_error")
    )
    first = json.loads(RunFolder(config.parent / f"{name}-{engine}").timeline.open().readline())
    return (
        f"{name} with {engine}: {seconds / floor:.1f} times the floor, "
        f"{tokens / seconds:,.0f} tokens/s, trainer idle {waited / seconds:.0%}, "
        f"refit {refit:.3f} s with a pause of {1000 * pause:.0f} ms, mismatch {mismatch:.3f}, "
        f"step 1 after {first['origin'] + first['trainer'][-1][2] - began:.0f} s"
    ) + "".join(f", {value} {unit}" for unit, value in memory.items())


def main() -> None:
    parser = workload.arguments(__doc__)
    parser.add_argument("--only", choices=WORKLOADS, action="append")
    parser.add_argument("--engine", action="append", help="by default vllm and transformers")
    parser.add_argument("--steps", type=int, default=8, help="measured, after warm-up")
    parser.add_argument("overrides", nargs="*", help="a.b=value, for Paceline")
    options, ceilings = parser.parse_args(), harness.Ceilings()
    print(f"{harness.hardware()} does {ceilings}")
    for name in options.only or WORKLOADS:
        for engine in options.engine or ["vllm", "transformers"]:
            print(measure(name, engine, options, ceilings), flush=True)


if __name__ == "__main__":
    main()
