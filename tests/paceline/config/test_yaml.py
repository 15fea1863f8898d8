import json
import random

import pytest
import yaml

from paceline.config import load_config
from paceline.config.yaml_io import dump_yaml, load_yaml
from paceline.errors import PacelineError
from tests.conftest import ROOT

LEAST = "model: {name: org/model}\ndata.train: rows.jsonl\nreward: math\n"
PIECES = [
    *("\n", "eq", "\t", "imes", "\r", "\b", "\xa0", "\x85", "\u2028", "é", "😀", "word " * 20),
    *("yes", "null", "true", "<<", "2026-01-02", "1e5", "089", "0o7", *" \\'\"01.-_:#={[,?~"),
]


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "a.yaml").write_text(LEAST + text)
        return load_config(tmp_path / "a.yaml", overrides)

    return load


@pytest.fixture
def awkward():
    rng = random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=rng.choice([0, 1, 2, 3, 9]))) for _ in range(500)]
    return {"model": {"args": [*texts, 1e-6, 1e22, -0.5, 3, None, True, {}]}, "insight": {"a": 1}}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("grpo.steps: 0100", 100),
        ("trainer.lr: 1e-6", 1e-6),
        ("run.resume: yes", True),
        ("data.shuffle: no", False),
        ("data.chat: off", False),
        ("data.answer_column: no", "no"),
        ("slurm.account: 2026-01-02", "2026-01-02"),
        (r"data.system_prompt: '\boxed{} \times'", r"\boxed{} \times"),
        (r'data.system_prompt: "\\boxed{} \\times"', r"\boxed{} \times"),
        (r'data.system_prompt: "A\nnext\tthen\r\ne) \u00e9"', "A\nnext\tthen\r\ne) é"),
        (f"data.system_prompt: {json.dumps('😀')}", "😀"),
    ],
)
def test_a_value_means_what_it_says(load, line, value):
    section, name = line.partition(":")[0].split(".")
    assert getattr(getattr(load(line), section), name) == value


def test_arguments_without_types_are_read_alike_in_files_and_overrides(load):
    reward = "{name: 'a:f', args: {strict: no, word: 'no', at: 1:30, n: 010, tolerance: 1e-3}}"
    expected = {"strict": False, "word": "no", "at": "1:30", "n": 10, "tolerance": 1e-3}
    assert load("", f"reward={reward}").reward[0].args == expected
    assert load(f"rollout: {{engine: vllm, engine_args: {reward}}}").rollout.engine_args == {
        "name": "a:f",
        "args": expected,
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("slurm: {hours: 1:30}", "slurm.hours: should be a number of hours, such as 1.5"),
        ("trainer: {lr: yes}", "trainer.lr: should be a valid number"),
        ("trainer: {lr: true}", "trainer.lr: should be a number, not true or false"),
        ("grpo: {max_lag: false}", "grpo.max_lag: should be a number"),
        ("trainer: {betas: [false, 0.9]}", "trainer.betas: should be a number"),
        ("slurm: {account: 0189}", "put quotes around it"),
        (r'data.system_prompt: "\x08"', "a.yaml:4: the text holds the control character U+0008"),
        ("data.template: {{prompt}}", "a.yaml:4: not valid YAML: a key must be text"),
        ("data.system_prompt: End with #### and a number", "a.yaml:4: #### starts a comment"),
        ("a: &a [*a]", "not valid YAML"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
         "over 100,000 values"),
    ],
    ids=lambda value: value[:30],
)  # fmt: skip
def test_a_value_that_would_be_misread_is_refused(load, line, message):
    with pytest.raises(PacelineError) as error:
        load(line)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "command",
    ["boxed{}", "frac", "times", "theta", "right)", "neq", "nu", "text{a}", "alpha", "e", "_",
     "vec", "Lambda", "sqrt", "xi", "underline"],
)  # fmt: skip
def test_latex_in_double_quotes_is_refused_with_the_cure(load, command):
    with pytest.raises(PacelineError, match=r"a\.yaml:4: .*single quotes"):
        load(f'data.system_prompt: "Use \\{command} here"')


def test_an_overrides_escapes_are_checked_too(load):
    with pytest.raises(PacelineError, match=r"reward: .*\\boxed is a control character"):
        load("", r'reward={name: regex, args: {pattern: "\boxed"}}')


def test_an_override_that_is_text_stays_as_typed(load):
    config = load("", r"data.system_prompt=\boxed{}", "data.eval=[ab]*.csv")
    assert config.data.system_prompt == r"\boxed{}" and config.data.eval.endswith("/[ab]*.csv")


def test_a_version_line_does_not_bring_back_yaml_1_1(tmp_path):
    (tmp_path / "a.yaml").write_text("%YAML 1.1\n---\na: [1:30, 0100]")
    assert load_yaml(tmp_path / "a.yaml") == {"a": ["1:30", 100]}


def test_an_8_bit_config_gets_its_line(tmp_path):
    (tmp_path / "a.yaml").write_bytes((LEAST + "# café").encode("cp1252"))
    with pytest.raises(PacelineError, match=r"a\.yaml:4: not UTF-8"):
        load_yaml(tmp_path / "a.yaml")


def test_what_is_written_reads_back(tmp_path, awkward):
    (tmp_path / "a.yaml").write_text(dump_yaml(awkward))
    assert load_yaml(tmp_path / "a.yaml") == awkward == yaml.safe_load(dump_yaml(awkward))


def test_a_run_folders_config_from_pyyaml_reads_back(tmp_path, awkward):
    (tmp_path / "metrics.jsonl").touch()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(awkward, sort_keys=False))
    assert load_yaml(tmp_path / "config.yaml") == awkward


def test_the_stored_run_keeps_its_settings():
    path = ROOT / "tests/stored/format_1/run/config.yaml"
    assert load_yaml(path) == yaml.safe_load(path.read_bytes())
