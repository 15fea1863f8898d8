"""The official client against a real model. `make test-all` downloads it first."""

import openai
import pytest
import transformers

from tests.support.project import Project
from tests.support.serving import Served

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Name the capital of France, and two of its sights."}]
GREEDY = {"model": NAME, "messages": MESSAGES, "temperature": 0, "max_tokens": 16}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("smollm"), NAME)
    try:
        yield Served(
            project, "--model", NAME, "--dtype", "float32", "--engine", "transformers"
        ).client
    finally:
        project.close()


@pytest.fixture(scope="module")
def greedy():
    """Transformers' own continuation of some ids: the text, and each token's logprob."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")

    def run(prompt):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=True
            )
        inputs = tokenizer(prompt, return_tensors="pt")
        options = {"output_logits": True, "return_dict_in_generate": True}
        out = model.generate(**inputs, do_sample=False, max_new_tokens=16, **options)
        length = inputs.input_ids.shape[1]
        text = tokenizer.decode(out.sequences[0, length:], skip_special_tokens=True)
        return text, [row.log_softmax(1).max().item() for row in out.logits], length

    return run


def test_models_and_the_api_key(client):
    assert [model.id for model in client.models.list()] == [NAME]
    assert client.models.retrieve(NAME).id == NAME
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_a_greedy_chat_equals_transformers_whole_or_streamed(client, greedy):
    text, logprobs, length = greedy(MESSAGES)
    reply = client.chat.completions.create(**GREEDY, logprobs=True, top_logprobs=3)
    (choice,) = reply.choices
    assert choice.message.content == text and "Paris" in text
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(logprobs, abs=1e-3)
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].token == e.token for e in entries)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, len(logprobs))

    with client.chat.completions.stream(**GREEDY, stream_options={"include_usage": True}) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        final = stream.current_completion_snapshot
    assert len(deltas) > 3 and "".join(deltas) == text
    assert (final.usage, final.choices[0].finish_reason) == (reply.usage, choice.finish_reason)


def test_greedy_completions_equal_transformers_in_one_batch(client, greedy):
    prompts = ["def add(a, b):", "東京は日本の", "1, 2, 3,"]
    reply = client.completions.create(model=NAME, prompt=prompts, temperature=0, logprobs=1)
    assert [choice.text for choice in reply.choices] == [greedy(prompt)[0] for prompt in prompts]
    assert reply.choices[2].logprobs.text_offset[:3] == [0, 1, 2]


def test_a_stop_string_cuts_the_text_even_inside_a_token_and_never_leaks(client):
    options = {"model": NAME, "prompt": "Monday, Tuesday,", "temperature": 0, "stop": "day, Thu"}
    (choice,) = client.completions.create(**options).choices
    assert (choice.text, choice.finish_reason) == (" Wednes", "stop")
    chunks = client.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " Wednes"


def test_a_seed_repeats_its_n_different_choices(client):
    def texts(seed):
        options = {"temperature": 1.5, "top_p": 0.95, "max_tokens": 6, "n": 3, "seed": seed}
        reply = client.chat.completions.create(**GREEDY | options)
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        return [choice.message.content for choice in reply.choices]

    first = texts(7)
    assert len(set(first)) == 3 and texts(7) == first != texts(8)
