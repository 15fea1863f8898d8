"""Data sets and rewards as they are written for other trainers, and what comes after a run."""

import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers

from paceline.errors import PacelineError
from tests.support.history import check_history
from tests.support.project import write_rows
from trainer_svc.checkpoint.export import export

FOR_TRL = """
import re

def format_reward_func(completions, **kwargs):
    contents = [completion[0]["content"] for completion in completions]
    return [1.0 if re.match(r"[a-m]", content) else 0.0 for content in contents]

async def task_reward_func(prompts, completions, completion_ids, task, ground_truth, **kwargs):
    assert kwargs["trainer_state"].max_steps == 4 and prompts[0][0]["role"] == "user"
    rows = zip(completion_ids, task, ground_truth)
    return [len(ids) + truth if kind == "math" else None for ids, kind, truth in rows]
"""
FOR_VERL = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "sums" and extra_info["split"] == "train"
    return {"score": len(solution_str) % 2, "truth": int(ground_truth), "pred": solution_str}
"""


def chat(n):
    return [{"role": "user", "content": f"{n}+{n}"}]


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def head(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).lm_head.weight


def test_trls_data_and_rewards_train_unchanged_and_each_is_logged(project):
    rows = [
        {"prompt": chat(n), "task": ["math", "code"][n % 2], "ground_truth": n} for n in range(8)
    ]
    write_rows(project.root / "train.jsonl", rows)
    (project.root / "trl_rewards.py").write_text(FOR_TRL)
    weighted = {"name": "trl_rewards.py:task_reward_func", "weight": 0.5}
    project.set({"reward": ["trl_rewards.py:format_reward_func", weighted]})
    project.train().finish()

    check_history(project)
    for r in project.rollouts():
        task = (len(r["tokens"]) + r["prompt_id"]) * (r["prompt_id"] % 2 == 0)
        assert r["reward"] == r["rewards"]["format_reward_func"] + 0.5 * task
    logged = {name for row in project.metrics() for name in row if name.startswith("rewards/")}
    assert logged == {"rewards/format_reward_func", "rewards/task_reward_func"}


@pytest.mark.slow
def test_verls_data_and_reward_train_unchanged_and_each_evaluation_is_of_one_version(project):
    rows = [
        {
            "data_source": "sums",
            "prompt": chat(n),
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(2 * n)},
            "extra_info": {"split": "train", "index": n},
        }
        for n in range(8)
    ]
    write_parquet(project.root / "train.parquet", rows)
    (project.root / "verl_reward.py").write_text(FOR_VERL)
    project.set({"data.train": "train.parquet", "data.eval": "train.parquet"})
    project.set({"reward": "verl_reward.py", "eval": {"every": 2, "samples": 4}, "grpo.max_lag": 2})
    project.set({"run.checkpoint_every": 2, "trainer.lr": 1e-2})
    project.train().finish()

    for r in project.rollouts():
        assert r["reward"] == len(r["completion"]) % 2
        assert r["rewards"]["compute_score/truth"] == 2 * r["prompt_id"]
    # Seeds are by prompt, so the same weights give the same completions on their own.
    alone = project.start("eval", "run/checkpoints/step_2", "--output", "seen.jsonl").finish()
    start, _, during, *_ = project.metrics()
    assert json.loads(alone).items() <= during.items()
    assert during["eval/length"] != start["eval/length"] and "eval/pass@4" in during
    assert len((project.root / "seen.jsonl").read_text().splitlines()) == 32


@pytest.mark.slow
def test_eval_scores_any_model_without_a_config(project, models):
    (project.root / "held.csv").write_text("Question;Answer\n1+1;2\n2+2;4\n" + "9" * 600 + ";0\n")
    flags = "--model", models("gpt2"), "--data", "held.csv", "--reward", "math", "--samples", 3
    output = project.start("eval", *flags, "sampling.max_new_tokens=4").finish()
    warning, result = output.split("\n", 1)
    assert "1 prompts" in warning and "do not fit" in warning
    assert (json.loads(result)["eval/completions"], json.loads(result)["eval/prompts"]) == (6, 2)
    assert "--data" in project.start("eval", "--model", models()).finish(status=1)


@pytest.mark.slow
@pytest.mark.parametrize("max_lag", [0, 2])
def test_dynamic_sampling_ends_even_when_every_group_is_filtered(project, max_lag):
    (project.root / "reward.py").write_text("def parity(completions): return [0.35] * 4")
    output = project.train("algorithm.preset=dapo", f"grpo.max_lag={max_lag}").finish()
    assert "Too few groups have unequal rewards" in output
    last = project.metrics()[-1]
    assert last["step"] == 4 and 0 < last["prompts/filtered"] <= 4 * 2 * 8


@pytest.mark.slow
def test_a_lora_run_resumes_and_exports_merged_or_as_an_adapter(project, models, tmp_path):
    import peft

    project.set({"lora.rank": 4, "trainer.lr": 1e-2, "run.resume": True})
    project.train("grpo.steps=2").finish()
    project.train().finish()
    check_history(project)
    project.start("export", "run", "adapter", "--adapter").finish()
    export(project.folder.root, tmp_path / "merged")

    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[1, 20, 30]])
    final = load(project.folder.model)(ids).logits
    assert not torch.allclose(load(models())(ids).logits, final, atol=1e-2)
    assert torch.allclose(load(tmp_path / "merged")(ids).logits, final, atol=1e-5)
    for folder in tmp_path / "adapter", project.folder.model / "adapter":
        adapted = peft.PeftModel.from_pretrained(load(models()), folder)
        assert torch.allclose(adapted(ids).logits, final, atol=1e-4)


@pytest.mark.slow
def test_export_takes_a_moved_checkpoint_and_refuses_what_it_cannot_do(project, models, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base")
    project.train(f"model.name={base}", "model.dtype=float32").finish()
    moved = (project.folder.checkpoints / "step_4").rename(tmp_path / "moved")
    shutil.rmtree(base)
    for arguments, options, message in [
        ((moved, tmp_path / "out"), {}, "--base"),
        ((moved, tmp_path), {}, "is not empty"),
        ((tmp_path, tmp_path / "out"), {}, "neither a checkpoint nor a run folder"),
        ((moved, tmp_path / "out"), {"adapter": True}, "has no adapter"),
    ]:
        with pytest.raises(PacelineError, match=message):
            export(*arguments, **options)
    project.start("export", moved, "out", "--base", models(), "--dtype", "bfloat16").finish()
    assert torch.equal(head(tmp_path / "out"), head(project.folder.model).bfloat16())
