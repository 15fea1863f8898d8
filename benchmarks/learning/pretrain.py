"""Pre-trains the model on worked solutions, until it solves some held-out problems."""

import contextlib
import hashlib
import json
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

from benchmarks.learning import workload
from benchmarks.learning.accuracy import autocast, score_folder
from benchmarks.learning.model import EOS, make_model, make_tokenizer
from benchmarks.learning.problems import Problem

# It stops in this band of held-out accuracy. Below it, the arithmetic is too weak for a short run.
LOWEST, HIGHEST = 0.3, 0.5
WARM_UP, CHECK_EVERY, MAX_STEPS = 100, 50, 4000
IGNORED = -100


def make_batch(tokenizer: transformers.PreTrainedTokenizerFast, step: int) -> dict[str, Any]:
    """Returns new problems, each with a solution that may take a shortcut."""
    seed = f"pre-training {step}"
    problems = workload.TASK.sample(workload.PRETRAINING_BATCH, seed, workload.HELD_OUT_PROMPTS)
    rng = random.Random(step)
    return encode(tokenizer, problems, [problem.demonstration(rng) for problem in problems])


def encode(
    tokenizer: transformers.PreTrainedTokenizerFast, problems: list[Problem], solutions: list[str]
) -> dict[str, Any]:
    """Returns a batch in which only the solutions carry a loss."""
    texts = [f"{one.prompt} {text} {EOS}" for one, text in zip(problems, solutions, strict=True)]
    # The padding is on the right, so needs no mask. With few shapes, few kernels are planned.
    padding = {"padding": True, "pad_to_multiple_of": 64 if workload.ON_GPU else None}
    tokens = torch.tensor(tokenizer(texts, **padding).input_ids)
    labels = tokens.masked_fill(tokens == tokenizer.pad_token_id, IGNORED)
    for row, problem in zip(labels, problems, strict=True):
        row[: len(problem.prompt.split())] = IGNORED
    return {"input_ids": tokens.to(workload.DEVICE), "labels": labels.to(workload.DEVICE)}


@torch.no_grad()
def chance_of_whole_solution(model: transformers.PreTrainedModel, batch: dict[str, Any]) -> float:
    """Returns the accuracy without lucky guesses. It takes one pass, and sampling hundreds."""
    with autocast():
        logits = model(batch["input_ids"], use_cache=False).logits[:, :-1].float()
    losses = F.cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="none")
    return losses.sum(1).neg().exp().mean().item()


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Asks for repeatable kernels, so that another machine can arrive at the same weights."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with mock.patch.dict(os.environ, CUBLAS_WORKSPACE_CONFIG=":4096:8"):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def train(model: transformers.PreTrainedModel) -> int:
    """Trains until held-out accuracy is in the band, and returns the steps that it took."""
    tokenizer = make_tokenizer()
    held_out = encode(tokenizer, workload.HELD_OUT, [one.solution() for one in workload.HELD_OUT])
    optimizer = torch.optim.AdamW(
        model.parameters(), workload.PRETRAINING_LR, betas=(0.9, 0.95), fused=True
    )
    schedule = transformers.get_constant_schedule_with_warmup(optimizer, WARM_UP)
    for step in range(1, MAX_STEPS + 1):
        with deterministic():
            with autocast():
                loss = model(**make_batch(tokenizer, step), use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % CHECK_EVERY == 0:
            found = chance_of_whole_solution(model, held_out)
            print(f"Pre-training step {step}: loss {loss.item():.3f}, accuracy {found:.3f}")
            if LOWEST <= found <= HIGHEST:
                return step
    raise SystemExit(f"Accuracy did not reach {LOWEST} to {HIGHEST} in {MAX_STEPS} steps")


def pretrained(folder: Path) -> dict[str, Any]:
    """Writes the model to `folder` unless it is there, and returns the record of its training."""
    record = folder / "pretraining.json"
    if not record.exists():
        began, tokenizer = time.monotonic(), make_tokenizer()
        steps = train(model := make_model(tokenizer))
        # Published models are in bf16, and so both sides begin with the same master weights.
        model.to(torch.bfloat16 if workload.ON_GPU else torch.float32).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        found = {
            "parameters": model.num_parameters(),
            "steps": steps,
            "seconds": round(time.monotonic() - began),
            "sha256": hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest(),
        }
        del model
        record.write_text(json.dumps(found | score_folder(folder)))
    return json.loads(record.read_text())
