import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from paceline.checks.preflight import check_inputs
from paceline.errors import PacelineError
from paceline.models.hub import model_folder
from paceline.models.packed.forward import hidden_states
from paceline.models.spec import ModelSpec
from paceline.teacher import local
from paceline.types import Turn
from rollout_svc.envs.teachers import Teachers
from tests.support.groups import completion, group
from tests.support.models import DEVICE, rewrite_config

PROMPT = group([1, 20, 21], []).prompt


def expected(folder, context, tokens, temperature=1.0, kept=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        logits = model(torch.tensor([[*context, *tokens]])).logits[0, len(context) - 1 : -1]
    rows = zip(logits / temperature, tokens, kept or [slice(None)] * len(tokens), strict=True)
    return [float(row[token] - row[ids].logsumexp(0)) for row, token, ids in rows]


def teachers(project, folder):
    project.set({"teacher.name": str(folder), "model.dtype": "float32", "model.max_length": 64})
    config = project.config()
    return Teachers(config, ModelSpec.load(model_folder(config.model), config, DEVICE), DEVICE)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_5", "bloom"])
async def test_its_logprobs_are_those_of_the_eager_model(project, models, monkeypatch, kind):
    monkeypatch.setattr(local, "_CHUNK_LOGITS", 3 * 64)
    sampled = [[5], [30, 2, 31, 32, 33, 34, 35], [7, 8]]
    project.set({"model.name": str(models(kind))})
    own = teachers(project, models(kind))
    own.sleep()
    taught = await own.taught(PROMPT, list(map(completion, sampled)), 0.7)
    for one, tokens in zip(taught, sampled, strict=True):
        reference = expected(models(kind), PROMPT.tokens, tokens, 0.7)
        assert one.teacher_logprobs == pytest.approx(reference, abs=1e-4)


async def test_it_reads_a_groups_prompt_once(project, models, monkeypatch):
    def counted(model, tokens, *rest):
        read.append(len(tokens))
        return hidden_states(model, tokens, *rest)

    own, read = teachers(project, models("llama")), []
    monkeypatch.setattr(local, "hidden_states", counted)
    await own.taught(PROMPT, [completion([5, 6, 7]), completion([8, 9])], 1.0)
    assert read == [len(PROMPT.tokens) + 2 + 1]


async def test_an_episode_is_read_as_it_was_sampled_and_over_the_kept_ids(project, models):
    def ids(*values):
        return np.array(values, np.int32)

    turns = Turn(ids(1, 20), 2, False), Turn(ids(40, 41), 1, True), Turn(ids(1, 50), 2, False)
    kept = [[5, 9], [6], [3, 7, 11], [8, 12], [13, 9]]
    episode = dataclasses.replace(
        completion([5, 6, 7, 8, 9]),
        turns=turns,
        kept_counts=ids(*map(len, kept)),
        kept_ids=np.concatenate(kept),
    )
    folder = models("llama")
    (taught,) = await teachers(project, folder).taught(PROMPT, [episode], 1.0)
    reference = expected(folder, [1, 20], [5, 6], kept=kept[:2])
    reference += expected(folder, [1, 20, 5, 6, 40, 41], [7], kept=kept[2:3])
    reference += expected(folder, [1, 50], [8, 9], kept=kept[3:])
    assert taught.teacher_logprobs == pytest.approx(reference, abs=1e-4)


def swap_two_ids(folder):
    tokenizer = json.loads((path := folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    path.write_text(json.dumps(tokenizer))


def shorten(folder):
    rewrite_config(folder, lambda config: config.update(max_position_embeddings=16))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (swap_two_ids, r"teacher\.name: the tokenizer of .* differs .* the id of '[xy]'"),
        (shorten, "reads only 16 tokens"),
        (shutil.rmtree, r"teacher\.name: cannot read"),
    ],
)
def test_a_teacher_that_cannot_read_the_student_is_refused_at_once(project, models, change, cause):
    change(shutil.copytree(models(), project.root / "teacher"))
    project.set({"teacher.name": "./teacher"})
    with pytest.raises(PacelineError, match=cause):
        check_inputs(project.config())
