"""The headline workload: GSM8K prompts into a random-weight model of Qwen2.5-1.5B's shape.

Random weights sample almost uniformly, so with one id in 256 a stop token, completion lengths
are geometric: a mean of 256 and a long tail, cut at 2,048.
Without a GPU everything shrinks, so that a script can be tried before it is sent to one.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from paceline.models.dims import ModelDims

ON_GPU = torch.cuda.is_available()
PROMPTS, GROUP, MEAN_LENGTH, MAX_NEW_TOKENS = (32, 8, 256, 2048) if ON_GPU else (2, 4, 8, 16)
MAX_LENGTH = MAX_NEW_TOKENS + 512
LR = 1e-6
REWARD = f"{Path(__file__).with_name('reward.py')}:parity"

_SIZES = (1536, 28, 12, 8960, 151936) if ON_GPU else (128, 2, 4, 96, 49152)
_NAMES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "vocab_size",
)
MODEL = transformers.Qwen2Config(
    **dict(zip(_NAMES, _SIZES, strict=True)),
    num_key_value_heads=2,
    tie_word_embeddings=True,
    eos_token_id=2,
)
SHAPE = ModelDims.of(MODEL.to_dict())
STOP_IDS = list(range(2, MODEL.vocab_size, MEAN_LENGTH))


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="for scratch")
    return parser


def write_inputs(options: argparse.Namespace, work: Path, model: Any = MODEL) -> None:
    """Writes the prompts, and a model of this config unless an earlier run has."""
    work.mkdir(parents=True, exist_ok=True)
    if not (work / "model/tokenizer.json").exists():
        random_model(model).save_pretrained(work / "model")
        transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(
            work / "model"
        )
        torch.cuda.empty_cache()
    with options.gsm8k.open() as source, (work / "prompts.jsonl").open("w") as prompts:
        for line in itertools.islice(source, 2048):
            chat = [{"role": "user", "content": json.loads(line)["question"]}]
            print(json.dumps({"prompt": chat}), file=prompts)


def prepare(options: argparse.Namespace, model: Any = MODEL) -> Path:
    """Writes the model, the prompts and Paceline's config. Returns the config's path."""
    write_inputs(options, work := options.work.absolute(), model)
    config = {
        "model": {"name": "./model", "max_length": MAX_LENGTH},
        "data": {"train": "prompts.jsonl"},
        "reward": REWARD,
        "grpo": {"prompts_per_step": PROMPTS, "group_size": GROUP, "max_lag": 4},
        "sampling": {"max_new_tokens": MAX_NEW_TOKENS, "stop_token_ids": STOP_IDS},
        "trainer": {"backend": "megatron", "lr": LR},
        "rollout": {"engine": "vllm"},
        "refit": {"transport": "nccl" if ON_GPU else "gloo"},
        "run": {"checkpoint_every": 0},
    }
    (work / "config.yaml").write_text(json.dumps(config))
    return work / "config.yaml"


def random_model(config: Any = MODEL) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    auto: Any = transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        auto = transformers.AutoModelForImageTextToText
    with torch.device("cuda" if ON_GPU else "cpu"):
        return auto.from_config(config, dtype=torch.bfloat16)


def weight_bytes() -> int:
    with torch.device("meta"):
        return 2 * transformers.AutoModelForCausalLM.from_config(MODEL).num_parameters()


def multiplied_parameters(shape: ModelDims) -> int:
    """Returns the dense parameters but an embedding that is not the head, as it is only indexed."""
    return shape.dense_parameters - (0 if shape.is_tied else shape.vocabulary * shape.hidden)


def operations(tokens: float, context: float, shape: ModelDims = SHAPE) -> float:
    """Of a forward pass, where a token attends to `context` on average. Training takes three."""
    attention = 4 * shape.layers * shape.heads * shape.head_size * context
    routed = shape.expert_parameters * shape.num_experts_per_tok // (shape.experts or 1)
    return tokens * (2 * (multiplied_parameters(shape) + routed) + attention)
