"""What must hold of a finished run's folder, whatever happened on the way."""

from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers

from tests.support.models import plain_logprobs
from trainer_svc.learners.state_files import StateFiles


def check_history(project, steps=None):
    config, rollouts = project.config(), project.rollouts()
    grpo, rows = config.grpo, len(Path(config.data.train).read_text().splitlines())
    numbers = list(range(1, (steps or grpo.steps) + 1))
    assert [row["step"] for row in project.metrics() if row["step"]] == numbers
    per_step = grpo.prompts_per_step * grpo.group_size
    assert Counter(r["step"] for r in rollouts) == dict.fromkeys(numbers, per_step)

    for r in rollouts:
        assert len(r["tokens"]) == len(r["logprobs"]) == len(r["versions"])
        assert r["versions"] == sorted(r["versions"])
        assert r["step"] - 1 - grpo.max_lag <= r["versions"][0] <= r["versions"][-1] < r["step"]

    trained = Counter((r["epoch"], r["prompt_id"]) for r in rollouts)
    assert set(trained.values()) == {grpo.group_size}, "a prompt was trained twice in an epoch"
    whole, rest = divmod(len(trained), rows)
    expected = Counter(dict.fromkeys(range(whole), rows)) + Counter({whole: rest})
    assert Counter(epoch for epoch, _ in trained) == expected, "a prompt was left out of an epoch"


@torch.no_grad()
def check_provenance(project):
    """Recomputes every completion's first version from the checkpoints that survived.

    A token from corrupt weights, or from a dead trainer's version of that number, would differ.
    """
    config, by_version = project.config(), defaultdict(list)
    for r in project.rollouts():
        by_version[r["versions"][0]].append(r)
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.name)
    for version, rollouts in sorted(by_version.items()):
        if version:
            read = StateFiles(project.folder.checkpoints / f"step_{version}").read
            model.load_state_dict({name: read(f"weights/{name}") for name in model.state_dict()})
        for r in rollouts:
            count = r["versions"].count(version)
            found = plain_logprobs(model, r["prompt_tokens"], r["tokens"][:count], 0.7)
            assert (found - torch.tensor(r["logprobs"][:count])).abs().max() < 1e-3, r
