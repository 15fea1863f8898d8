import pytest

from paceline.config import Config
from paceline.config.schema import DataConfig
from paceline.data import Rows
from paceline.errors import PacelineError
from tests.support.models import BOS, EOS, OTHER_EOS, configure
from trainer_svc.rollouts.prompts import Prompts

CHAT = [{"role": "user", "content": "12"}]


def prompts(folder, texts, chat=None, system_prompt=None, **sections):
    rows = Rows("train.jsonl", ({"prompt": text} for text in texts))
    data = DataConfig(train="unused", chat=chat, system_prompt=system_prompt)
    return Prompts(rows, configure(folder, **sections)[1], data)


def test_a_system_prompt_goes_before_prompts_that_have_none(models):
    own = [{"role": "system", "content": "own:"}, *CHAT]
    source = prompts(models(), ["12", CHAT, own], system_prompt="do:")
    texts = [source.spec.tokenizer.decode(prompt.tokens) for prompt in source]
    assert texts == ["<s>do:12=", "<s>do:12=", "<s>own:12="]


@pytest.mark.parametrize(
    ("prompt", "chat", "text"),
    [
        (CHAT, None, "<s>12="),
        ("12", None, "<s>12="),
        ("12", False, "<s>12"),
        ("<s>12", False, "<s>12"),
        ([*CHAT, {"role": "assistant", "content": "so"}], None, "<s>12so"),
    ],
)
def test_there_is_one_bos_though_template_and_tokenizer_both_add_it(models, prompt, chat, text):
    source = prompts(models(), [prompt], chat)
    tokens = source.get(0, 0).tokens.tolist()
    assert tokens.count(BOS) == 1
    assert source.spec.tokenizer.decode(tokens) == text


def test_every_end_id_is_found(models):
    assert configure(models())[1].end_ids() == {EOS, OTHER_EOS}


def test_replicas_never_see_generation_config(models):
    assert "generation_config.json" not in configure(models())[1].files()


def test_prompts_without_room_are_skipped_and_none_left_is_an_error(models):
    limits = {"model": {"max_length": 32}, "sampling": {"max_new_tokens": 8}}
    source = prompts(models(), ["1" * (length - 2) for length in (40, 31, 32)], **limits)
    assert [(prompt.id, len(prompt.tokens)) for prompt in source] == [(1, 31)]
    with pytest.raises(PacelineError, match=r"no prompt in train\.jsonl is shorter than"):
        prompts(models(), ["1" * 30], **limits).check()


def test_a_context_below_max_new_tokens_is_a_config_that_replicas_accept(models):
    config, spec = configure(models(), sampling={"max_new_tokens": 4096})
    assert (
        Config.model_validate_json(spec.resolve(config).model_dump_json()).model.max_length == 512
    )


def test_chats_without_a_template_name_the_key_that_supplies_one(models, tmp_path):
    source = prompts(models(), [CHAT])
    source.spec.tokenizer.chat_template = None
    with pytest.raises(PacelineError, match=r"no chat template.*model\.chat_template"):
        source.check()
    (tmp_path / "chat.jinja").write_text("?{{ messages[0].content }}:")
    source = prompts(models(), [CHAT], model={"chat_template": tmp_path / "chat.jinja"})
    assert source.spec.tokenizer.decode(source.get(0, 0).tokens) == "?12:"


def test_the_templates_variables_shape_every_prompt(models, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}{{ style }}")
    model = {"chat_template": tmp_path / "chat.jinja", "chat_template_kwargs": {"style": "?"}}
    source = prompts(models(), ["1", CHAT], model=model)
    assert [source.spec.tokenizer.decode(prompt.tokens) for prompt in source] == ["1?", "12?"]
    with pytest.raises(PacelineError, match="'stile' is not read"):
        prompts(models(), ["1"], model=model | {"chat_template_kwargs": {"stile": "?"}})


def offering_tools(folder, chat=None):
    rows = [{"prompt": "1"}, {"prompt": "2", "tools": [{"function": {"name": "add"}}]}]
    data = DataConfig(train="unused", chat=chat)
    return Prompts(Rows("train.jsonl", rows), configure(folder)[1], data)


def test_a_rows_tools_reach_the_template(models):
    source = offering_tools(models())
    tokenizer = source.spec.tokenizer
    tokenizer.chat_template = "{{ tools[0].function.name if tools }}:{{ messages[0].content }}"
    assert [tokenizer.decode(prompt.tokens) for prompt in source.all()] == [":1", "add:2"]


@pytest.mark.parametrize(("chat", "cause"), [(None, "does not show tools"), (False, "raw text")])
def test_tools_that_would_not_be_shown_are_an_error_before_any_work(models, chat, cause):
    with pytest.raises(PacelineError, match=f"prompt 1: .*{cause}"):
        offering_tools(models(), chat).check()
