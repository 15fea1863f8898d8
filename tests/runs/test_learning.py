"""Whole runs raise held-out reward, with or without lag, and only if rewards mean something.

A prompt is a letter, a digit and a sign, in any order. The model is pre-trained to repeat any one
of the three, and is then rewarded for repeating the letter.
"""

import itertools
import os
import random
import string

import pytest
import torch

from paceline.config.algorithm import PRESETS
from tests.support.history import check_history
from tests.support.models import DEVICE, EOS, random_model, save_tiny_model, tiny_tokenizer
from tests.support.project import write_rows

pytestmark = pytest.mark.slow

REWARD = """
import random

def letter(completions, answer, **columns):
    return [float(text == truth) for text, truth in zip(completions, answer)]

def shuffled(completions, answer, held_out, prompts, **columns):
    scores = letter(completions, answer)
    if not held_out[0]:
        random.Random(prompts[0]).shuffle(scores)
    return scores
"""
TRIPLES = itertools.product(string.ascii_lowercase, string.digits, "+-?:.")
WORDS = ["".join(word) for triple in TRIPLES for word in itertools.permutations(triple)]
random.Random(0).shuffle(WORDS)
HELD_OUT, TRAIN = WORDS[:128], WORDS[128:]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    model, tokenizer, rng = random_model("qwen3").to(DEVICE), tiny_tokenizer(), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)
    for _ in range(300):
        texts = [f"{word}={rng.choice(word)}" for word in rng.sample(TRAIN, 64)]
        ids = torch.tensor([[*row, EOS] for row in tokenizer(texts).input_ids], device=DEVICE)
        labels = ids.clone()
        labels[:, :-2] = -100
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return save_tiny_model(tmp_path_factory.mktemp("pretrained"), "qwen3", model)


def gain(project, model, reward, max_lag, **changes):
    for name, words in ("train", TRAIN), ("eval", HELD_OUT):
        rows = [{"prompt": w, "answer": max(w), "held_out": name == "eval"} for w in words]
        write_rows(project.root / f"{name}.jsonl", rows)
    (project.root / "reward.py").write_text(REWARD)
    project.set(
        {
            "model.name": str(model),
            "data.eval": "eval.jsonl",
            "reward": f"reward.py:{reward}",
            "grpo": {"steps": 40, "prompts_per_step": 16, "group_size": 8, "max_lag": max_lag},
            "sampling": {"max_new_tokens": 3},
            "eval.samples": 8,
            "trainer.lr": 1e-4,
        }
    )
    if DEVICE.type == "cuda":
        project.set({"trainer.backend": "megatron", "refit.transport": "nccl"})
        project.set({"rollout.engine": "vllm", "rollout.max_running": 128})
    if max_lag:
        project.set({"grpo.lead": max_lag})
    project.set(changes)
    project.train().finish(seconds=400)
    first, *_, last = rows = project.metrics()
    assert max(row["lag/max"] for row in rows[1:]) == max_lag
    print(reward, max_lag, changes, f"{first['eval/reward']:.3f} -> {last['eval/reward']:.3f}")
    return last["eval/reward"] - first["eval/reward"]


@pytest.mark.parametrize("max_lag", [0, 2])
def test_held_out_reward_rises(project, pretrained, max_lag):
    assert gain(project, pretrained, "letter", max_lag) >= 0.2
    check_history(project)


@pytest.mark.parametrize("seed", range(int(os.getenv("PRESET_SEEDS", "1"))))
@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"default"}))
def test_each_preset_learns(project, pretrained, preset, seed):
    changes = {"algorithm.preset": preset, "run.seed": seed, "grpo.steps": 30}
    assert gain(project, pretrained, "letter", 1, **changes) >= 0.2


def test_lora_learns_under_top_p_with_several_updates_a_batch(project, pretrained):
    changes = {"lora.rank": 8, "trainer.lr": 1e-3, "sampling.top_p": 0.95, "grpo.steps": 30}
    changes |= {"algorithm.minibatches": 2, "algorithm.correction": "truncated"}
    assert gain(project, pretrained, "letter", 1, **changes) >= 0.2


def test_shuffled_rewards_teach_nothing(project, pretrained):
    assert gain(project, pretrained, "shuffled", 0) < 0.1
