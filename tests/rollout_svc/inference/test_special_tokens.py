"""Tags that are special tokens are text. Tokens that frame or stop a sequence are not."""

import pytest

from rollout_svc.inference import Model
from rollout_svc.inference.text import Detokenizer, decode_completions
from tests.support.scripted import byte_tokenizer, save_scripted_model

SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|answer|>", "<|end_of_turn|>"]
TEXTS = [
    ("<think>é</think>4<end>", "<think>é</think>4"),
    ("<tool_call>{}</tool_call><|end_of_turn|>", "<tool_call>{}</tool_call>"),
    ("a<pad><|answer|>b<end>", "a<|answer|>b"),
    ("<think>cut off</think>", "<think>cut off</think>"),
    ("<tool_call>cut off</tool_call>", "<tool_call>cut off</tool_call>"),
]


@pytest.mark.parametrize(("sampled", "text"), TEXTS)
def test_a_reward_reads_tags_and_no_stop_token(sampled, text):
    tokenizer = byte_tokenizer(special=SPECIAL)
    assert decode_completions(tokenizer, [tokenizer.encode(sampled)]) == [text]


@pytest.mark.parametrize(("sampled", "text"), TEXTS)
def test_a_stream_gives_tags_and_no_stop_token(sampled, text):
    tokenizer = byte_tokenizer(special=SPECIAL)
    stream = Detokenizer(tokenizer, tokenizer.encode("<go>"), tokenizer.encode("<|end_of_turn|>"))
    assert "".join(stream.add(token, False) for token in tokenizer.encode(sampled)) == text


def test_a_model_returns_its_thinking_tags(tmp_path):
    pieces = ["<think>", "Two and two.", "</think>", "Four."]
    with Model(save_scripted_model(tmp_path, pieces, special=SPECIAL), engine="transformers") as m:
        assert m.generate("2 + 2?").text == "".join(pieces)
