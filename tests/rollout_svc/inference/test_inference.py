"""The Python interface, `paceline generate`, and the parts that make text of tokens."""

import asyncio
import json
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from paceline.errors import PacelineError
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.envs.episodes import EpisodeBackend
from rollout_svc.inference import AsyncModel, Model, Output
from rollout_svc.inference.text import StopChecker, decode_completions
from rollout_svc.openai.steering import Job
from tests.support.models import EOS, OTHER_EOS, VOCABULARY, random_model, tiny_tokenizer
from tests.support.project import wait_until

OPTIONS = {"engine": "transformers", "dtype": "float32"}


@pytest.fixture(scope="module")
def model(models):
    with Model(models(), max_batch=4, **OPTIONS) as model:
        yield model


def test_greedy_text_equals_transformers_for_chats_and_raw_prompts(model):
    for prompt, raw, text in ("12+3", False, "12+3="), ("12+3", True, "12+3"):
        ids = torch.tensor([tiny_tokenizer().encode(text)])
        ends = {"eos_token_id": [EOS, OTHER_EOS], "attention_mask": torch.ones_like(ids)}
        expected = random_model("qwen3").generate(ids, max_new_tokens=12, do_sample=False, **ends)
        output = model.generate(prompt, raw=raw, temperature=0, max_tokens=12)
        assert output.tokens == expected[0, ids.shape[1] :].tolist()
        assert output.text == tiny_tokenizer().decode(output.tokens, skip_special_tokens=True)


def test_many_at_once_and_a_stream_give_what_one_at_a_time_does(model):
    prompts, options = [str(n) * n for n in range(1, 10)], {"seed": 3, "max_tokens": 9}
    alone = [model.generate(prompt, **options).text for prompt in prompts]
    assert [output.text for output in model.generate_many(prompts, **options)] == alone
    assert "".join(piece.text for piece in model.stream(prompts[0], **options)) == alone[0]


def test_leaving_a_stream_cancels_it_and_bad_input_is_an_error(model):
    stream = model.stream("1", temperature=0)
    next(stream)
    stream.close()
    wait_until(lambda: not model._model.generator.runner._running, "the cancel")
    with pytest.raises(PacelineError, match="context holds 512"):
        model.generate("1" * 600)
    with pytest.raises(PacelineError, match="top_p"):
        model.generate("1", top_p=0)


async def test_a_closed_model_fails_whoever_asks(models):
    model = AsyncModel(models(), **OPTIONS)
    model.close()
    for _ in range(2):
        with pytest.raises(PacelineError, match="closed"):
            await asyncio.wait_for(model.generate("1"), 30)


@pytest.mark.slow
def test_generate_writes_a_line_for_each_completion_in_order(project, models, model):
    (project.root / "in.csv").write_text("Question,id\n1+1,007\n" + "9" * 600 + ",b\n2+2,c\n")
    flags = "--model", models(), "--input", "in.csv", "--output", "out.jsonl", "--max-tokens", 5
    output = project.start("generate", *flags, "--samples", 2, "--seed", 0).finish(status=1)
    assert "2 completions could not be made" in output
    lines = list(map(json.loads, (project.root / "out.jsonl").read_text().splitlines()))
    assert [(line["id"], "error" in line) for line in lines[::2]] == [
        ("007", False),
        ("b", True),
        ("c", False),
    ]
    assert len(lines) == 6 and lines[0]["tokens"] != lines[1]["tokens"]


@pytest.mark.slow
@pytest.mark.vllm35
def test_generate_with_vllm_prints_the_completion_and_nothing_else(models, model):
    command = [
        sys.executable,
        "-m",
        "paceline",
        "generate",
        "--model",
        models(),
        "--engine",
        "vllm",
    ]
    flags = "--prompt", "12+3", "--temperature", "0", "--max-tokens", "4", "--max-batch", "4"
    expected = model.generate("12+3", temperature=0, max_tokens=4).text
    assert subprocess.check_output([*command, *flags], text=True, timeout=400) == expected + "\n"


def test_an_episode_keeps_sampled_tokens_that_would_tokenise_otherwise(model):
    a, b, ab = map(VOCABULARY.index, ["a", "b", "ab"])
    episode = EpisodeBackend(model._model.generator, SamplingParams(max_tokens=4), 0, 9)
    episode._record(Job([1], SamplingParams(), unexpanded=[1]), [], Output(tokens=[a, b]))
    assert episode.encode("<s>abab", False) == [1, a, b, ab]
    assert episode.encode("<s>bab", False) == [1, b, ab]


@pytest.mark.parametrize(
    ("pieces", "passed"),
    [
        (["xa", "bc"], ["x", ""]),
        (["xa", "b", "a", "x"], ["x", "", "ab", "ax"]),
        (["aab", "c"], ["a", ""]),
    ],
)
def test_text_that_may_begin_a_stop_string_is_held_back(pieces, passed):
    stop_checker = StopChecker(["abc"])
    assert [stop_checker.add(piece) for piece in pieces] == passed


def word_pieces():
    """Transformers takes the space out of its `do n't` after Rust has decoded."""
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece({"do": 3, "n't": 4, "[UNK]": 0}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, clean_up_tokenization_spaces=True
    )


@pytest.mark.parametrize(
    ("make", "first"),
    [(tiny_tokenizer, "+-"), (word_pieces, "don't"), (transformers.ByT5Tokenizer, "\0\1")],
)
def test_a_reward_reads_the_text_that_transformers_decodes(make, first):
    tokenizer, ids = make(), [[3, 4], [], [1, 3, 2, 4, 200]]  # Special ids, and one past a table.
    expected = [tokenizer.decode(own, skip_special_tokens=True) for own in ids]
    assert decode_completions(tokenizer, ids) == expected
    assert expected[0] == first
