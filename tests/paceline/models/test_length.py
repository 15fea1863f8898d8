"""The default of sampling.max_new_tokens."""

import json

import pytest

from paceline.config import Config
from paceline.config.sampling import MAX_KEPT_IDS
from paceline.models.hub import check_model
from paceline.models.length import with_default_length
from paceline.models.probe import probe
from paceline.models.validate import longest
from tests.support.models import configure, random_model, save_tiny_model

PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
THINKS = PLAIN + "{% if enable_thinking is false %}<think></think>{% endif %}"


def length(folder, files, context=131_072, model=None, **sections):
    files = {"config.json": {"model_type": "llama", "max_position_embeddings": context}} | files
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    model = {"name": str(folder)} | (model or {})
    config = Config(model=model, data={"train": "unused"}, reward="math", **sections)
    return with_default_length(config).sampling.max_new_tokens


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4096),
        ({"chat_template.jinja": PLAIN}, 4096),
        ({"chat_template.jinja": THINKS}, 16_384),
        ({"chat_template.jinja": PLAIN + "<think>\n"}, 16_384),
        ({"chat_template.json": {"chat_template": THINKS}}, 16_384),
        ({"tokenizer_config.json": {"chat_template": THINKS}}, 16_384),
        ({"tokenizer_config.json": {"chat_template": [{"template": THINKS}]}}, 16_384),
        ({"tokenizer_config.json": {"chat_template": PLAIN, "added": ["<think>"]}}, 4096),
    ],
)
def test_the_default_follows_the_chat_template(tmp_path, files, expected):
    assert length(tmp_path, files) == expected


def test_the_runs_own_template_decides(tmp_path):
    files = {"chat_template.jinja": PLAIN, "own.jinja": THINKS}
    assert length(tmp_path, files, model={"chat_template": tmp_path / "own.jinja"}) == 16_384


def test_the_default_stays_within_the_context(tmp_path):
    assert length(tmp_path, {}, context=2048) == 2047
    assert length(tmp_path, {}, model={"max_length": 1000}) == 999


def test_a_context_under_another_name_bounds_the_default_too(tmp_path):
    assert length(tmp_path, {"config.json": {"model_type": "gpt2", "n_positions": 1024}}) == 1023


def test_the_default_leaves_room_to_report_what_top_p_kept(tmp_path):
    found = length(tmp_path, {"chat_template.jinja": THINKS}, sampling={"top_p": 0.95})
    assert found == MAX_KEPT_IDS // (8 * 256) == 12_288


@pytest.mark.parametrize("given", [256, 4096])
def test_a_length_that_is_set_stays(tmp_path, given):
    files = {"chat_template.jinja": THINKS}
    assert length(tmp_path, files, sampling={"max_new_tokens": given}) == given


@pytest.mark.parametrize(("is_enabled", "expected"), [(False, 4096), (True, 16_384)])
def test_thinking_that_is_switched_off_needs_no_room(tmp_path, is_enabled, expected):
    model = {"chat_template_kwargs": {"enable_thinking": is_enabled}}
    assert length(tmp_path, {"chat_template.jinja": THINKS}, model=model) == expected


def test_longrope_stays_within_its_original_context_by_default(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    model = random_model("phi3", rope_parameters=rope, original_max_position_embeddings=128)
    config, spec = configure(save_tiny_model(tmp_path, "phi3", model))
    assert spec.max_length == longest(config, check_model(config.model)) == 128
    assert probe(spec).is_packed
    assert configure(tmp_path, model={"max_length": 300})[1].max_length == 300
