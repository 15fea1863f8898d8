import re
from pathlib import Path

import pytest

from paceline.config import load_config
from paceline.config.load import KEYS, SECTIONS
from paceline.config.reference import reference
from paceline.errors import PacelineError
from tests.conftest import ROOT

FILES = (".py", ".log", ".md", ".proto")
LEAST = "model: {name: org/model}\ndata: {train: rows.jsonl}\nreward: math\n"


@pytest.fixture
def load(tmp_path):
    def load(text=LEAST, *overrides):
        (tmp_path / "demo.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "demo.yaml", overrides)

    return load


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.yaml")), ids=lambda p: p.name)
def test_the_examples_load(example):
    for view in load_config(example).by_environment().values():
        assert view.data.train.startswith(("reasoning-gym:", f"{ROOT}/examples/"))


def test_paths_are_relative_to_the_file_and_in_overrides_to_the_working_directory(load, tmp_path):
    config = load(LEAST.replace("math", "mine.py:score"), "data.eval=held.jsonl", "run.dir=007")
    assert config.data.train == f"{tmp_path}/rows.jsonl"
    assert config.reward[0].name == f"{tmp_path}/mine.py:score"
    assert (config.data.eval, config.run.dir) == (f"{Path.cwd()}/held.jsonl", Path.cwd() / "007")
    assert load().run.dir == Path.cwd() / "runs/demo"


def test_overrides_are_read_by_their_field(load):
    overrides = "trainer.lr=2e-5", "run.resume=true", "trainer.betas=[0, 0.5]", "grpo.lead=null"
    config = load(LEAST + "grpo: {lead: 0, max_lag: 4}\n", *overrides)
    assert (config.trainer.lr, config.trainer.betas) == (2e-5, (0, 0.5))
    assert config.run.resume is True and config.grpo.batches_ahead == 2


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (LEAST + "gpro: {steps: 1}", None, "unknown key gpro: did you mean grpo?"),
        (LEAST + "grpo: {lr: 1}", None, "unknown key grpo.lr: did you mean trainer.lr?"),
        (LEAST, "rollout.engine_args.a.b=1", "rollout.engine_args is one setting, so give"),
        (LEAST, "reward.weight=2", "unknown key reward.weight: reward is one setting"),
        (LEAST + "grpo: 3", None, "grpo is a section"),
        (LEAST + "reward: math", None, "demo.yaml:4: not valid YAML: reward is set twice"),
        (LEAST + "grpo: {steps: [", None, "not valid YAML"),
        ("- a list", None, "expected a mapping"),
        ("reward: math", None, "model.name is required"),
        ("model: {name: m}", None, "data.train is required; reward is required"),
        (LEAST.replace("reward: math", ""), None, "reward is required"),
        (LEAST, "grpo.steps", "write a.b=value"),
        (LEAST, "grpo.steps=0", "grpo.steps: should be greater than or equal to 1, not '0'"),
        (LEAST, "trainer.lr=nan", "trainer.lr: should be a finite number"),
        (LEAST, "trainer.listen=7000", "'7000' is not host:port"),
        (LEAST, "grpo.lead=2", "lead (2) cannot be above max_lag (1)"),
        (LEAST, "eval.samples=2", "the eval settings need data.eval"),
        (LEAST, "run.deterministic=true", "needs grpo.max_lag=0"),
        (LEAST, "data.train=[]", "data.train: expected a file, or a list of files"),
        (LEAST, "data.template=Solve {question}", "it needs a placeholder, such as {{prompt}}"),
        (LEAST, "data.encoding=klingon", "'klingon' is no text encoding"),
        (LEAST, "reward=[{name: math, wieght: 2}]", "reward.0.wieght"),
        (LEAST, "algorithm.preset=ppo", "algorithm.preset: should be 'default', 'grpo'"),
        (LEAST, "algorithm.correction_max=5", "need the correction truncated or masked"),
        (LEAST, "algorithm.minibatches=3", "must divide grpo.prompts_per_step"),
        (LEAST + "algorithm: {loss: 'my:f'}", "algorithm.clip_low=0", "loss takes the place of"),
        (LEAST + "sampling: {top_k: 1024}", "sampling.max_new_tokens=9000", "lower sampling.top_k"),
        (LEAST + "lora: {targets: [experts]}", "lora.rank=4", "a multiple of 8"),
        (LEAST + "lora: {rank: 8, targets: [experts]}", "rollout.engine=vllm", "on experts need"),
        (LEAST, "lora.alpha=4", "the lora settings need lora.rank"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(load, text, override, message):
    with pytest.raises(PacelineError) as error:
        load(text, *filter(None, [override]))
    assert message in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("more", "lr"),
    [
        ("", 1e-6),
        ("lora: {rank: 8}", 1e-5),
        ("lora: {rank: 8}\ntrainer: {warmup_steps: 2}", 1e-5),
        ("lora: {rank: 8}\ntrainer: {lr: 1e-6}", 1e-6),
    ],
)
def test_the_default_learning_rate_is_higher_with_lora(load, more, lr):
    assert load(LEAST + more).trainer.lr == lr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(load, encoding):
    assert load(("# café\n" + LEAST).replace("\n", "\r\n").encode(encoding)) == load()


def test_the_reference_is_fresh_and_the_docs_name_only_real_keys():
    assert (ROOT / "docs/config.md").read_text() == reference(), "run `make docs`"
    pattern = rf"`((?:{'|'.join(SECTIONS)})\.\w+)[`=]"
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        named = {key for key in re.findall(pattern, page.read_text()) if not key.endswith(FILES)}
        assert named <= KEYS.keys(), page
