"""Mistral's tokenizer is the same on the trainer, on replicas and in the saved model."""

import base64
import json

import pytest

from paceline.models.chat import encode
from tests.support.models import configure, random_model, save_tiny_model
from tests.support.saved import train_and_save

pytestmark = pytest.mark.slow  # vLLM brings mistral_common, which these are about.

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
TEMPLATE = "<s>{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
EXPECTED = [1, 3, *(len(SPECIAL) + byte for byte in b"hi"), 4]


def write_tekken(folder):
    sizes = {"default_vocab_size": 256 + len(SPECIAL), "default_num_special_tokens": len(SPECIAL)}
    tekken = {
        "config": {"pattern": r"\w+|\W", "num_vocab_tokens": 256, "version": "v7"} | sizes,
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None}
            for n in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(SPECIAL)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


@pytest.fixture(params=["tekken.json alone", "tokenizer.json too"])
def mistral(request, tmp_path):
    pytest.importorskip("mistral_common")
    folder = save_tiny_model(tmp_path / "in", "mistral", random_model("mistral", vocab_size=272))
    for path in folder.glob("tokenizer*"):
        path.unlink()
    write_tekken(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if request.param == "tokenizer.json too":
        configure(folder)[1].tokenizer.save_pretrained(folder)
    return folder


def test_the_trainer_applies_the_template_with_its_special_tokens(mistral):
    tokenizer = configure(mistral)[1].tokenizer
    assert tokenizer.is_fast and encode(tokenizer, "hi") == EXPECTED


def test_a_replica_gets_the_same_tokenizer(mistral, tmp_path):
    for name, content in configure(mistral)[1].files().items():
        (tmp_path / name).write_bytes(content)
    assert encode(configure(tmp_path)[1].tokenizer, "hi") == EXPECTED


def test_the_saved_model_keeps_the_tokenizer_in_both_formats(mistral, tmp_path):
    train_and_save(mistral, out := tmp_path / "out")
    assert (out / "tekken.json").read_bytes() == (mistral / "tekken.json").read_bytes()
    assert encode(configure(out)[1].tokenizer, "hi") == EXPECTED
