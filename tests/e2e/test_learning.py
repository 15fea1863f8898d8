"""Whole runs raise held-out reward, with or without lag, and only if rewards mean something."""

import os

import pytest

from paceline.config.algorithm import PRESETS
from tests.support.history import check_history
from tests.support.letters import HELD_OUT, REWARD, TRAIN, pretrained_model
from tests.support.models import DEVICE, save_tiny_model
from tests.support.project import write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("pretrained"), "qwen3", pretrained_model())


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


@pytest.mark.presets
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


def test_a_teacher_alone_teaches_its_own_answers(project, pretrained):
    write_rows(project.root / "train.jsonl", [{"prompt": word} for word in TRAIN])
    write_rows(project.root / "eval.jsonl", [{"prompt": word} for word in HELD_OUT])
    del project.settings["reward"]
    project.set({"teacher.name": str(pretrained), "data.eval": "eval.jsonl", "trainer.lr": 2e-3})
    project.set({"grpo": {"steps": 20, "prompts_per_step": 8}, "sampling.max_new_tokens": 3})
    output = project.train().finish()
    assert "teacher KL" in output
    assert "equal rewards" not in output and "learned nothing" not in output
    first, *_, last = project.metrics()
    assert last["eval/teacher/kl"] < 0.6 * first["eval/teacher/kl"]
    assert all(
        row["advantage"] is not None for row in project.rollouts() if not row.get("held_out")
    )
