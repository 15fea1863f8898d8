from pathlib import Path

import pytest

from paceline.config import Config, load_config
from paceline.config.teacher import TeacherConfig
from paceline.config.yaml_io import dump_yaml
from paceline.errors import PacelineError

MIX = """
model: {name: org/model}
data: {system_prompt: Be brief.}
reward: math
scoring: {workers: 3}
sampling: {max_new_tokens: 64, temperature: 0.5}
eval: {samples: 4}
environments:
  - {name: sums, data: {train: sums.jsonl, eval: test.jsonl}, weight: 3}
  - name: tools
    data: {train: tasks.jsonl}
    agent: {name: 'my_agent.py:play'}
    sampling: {max_new_tokens: 512}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=MIX):
        (tmp_path / "mix.yaml").write_text(text)
        return load_config(tmp_path / "mix.yaml", overrides)

    return load


def test_each_environment_inherits_the_top_level_keys_that_can_apply_to_it(load, tmp_path):
    sums, tools = load().by_environment().values()
    assert (sums.data.train, sums.data.system_prompt) == (f"{tmp_path}/sums.jsonl", "Be brief.")
    assert (sums.reward[0].name, sums.scoring.workers, sums.eval.samples) == ("math", 3, 4)
    assert tools.agent.name == f"{tmp_path}/my_agent.py:play"
    assert (tools.reward, tools.data.system_prompt, tools.eval.samples) == ((), None, 1)
    assert (sums.sampling.max_new_tokens, tools.sampling.max_new_tokens) == (64, 512)
    assert tools.sampling.temperature == 0.5


def test_a_top_level_agent_is_for_the_entries_that_have_no_reward(load):
    entries = "environments=[{name: a}, {name: b, reward: math}]"
    top = "data.train=x", "agent.name=my:play", "reward=[]", "sampling.stop=.", "eval.samples=1"
    a, b = load(entries, *top).by_environment().values()
    assert (a.agent.name, a.sampling.stop, a.data.system_prompt) == ("my:play", (), None)
    assert (b.agent.name, b.sampling.stop, b.data.system_prompt) == (None, (".",), "Be brief.")


def test_a_dict_without_environments_is_the_case_of_one():
    sections = {"model": {"name": "./m"}, "data": {"train": Path("a.csv")}, "reward": "math"}
    config = load_config(sections, ["grpo.steps=3"])
    assert config.by_environment() == {"default": config} and config.grpo.steps == 3
    assert (config.model.name, config.data.train) == (f"{Path.cwd()}/m", f"{Path.cwd()}/a.csv")
    assert config.run.dir == Path.cwd() / "runs/default"


def test_an_override_reaches_one_environment_by_its_name(load, tmp_path):
    config = load("environments.tools.weight=2", "environments.tools.data.eval=held.jsonl")
    data = config.by_environment()["tools"].data
    assert [entry.weight for entry in config.environments] == [3, 2]
    assert (data.train, data.eval) == (f"{tmp_path}/tasks.jsonl", f"{Path.cwd()}/held.jsonl")


def test_the_views_survive_the_wire_and_the_run_folder(load):
    config = load()
    sent = Config.model_validate_json(config.model_dump_json())
    stored = load(text=dump_yaml(config.model_dump(mode="json")))
    dumps = [[v.model_dump() for v in c.by_environment().values()] for c in (config, sent, stored)]
    assert dumps[0] == dumps[1] == dumps[2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("environments.sums.weight=0", "weight: should be greater than 0"),
        ("environments.sum.weight=2", "environments.sum.weight names no environment's key"),
        ("environments.sums.name=tools", "two environments are named tools"),
        ("environments.sums.name=a/b", "'a/b' must be up to 64 letters"),
        ("environments.sums.data.tran=x", "sums: unknown key data.tran: did you mean data.train?"),
        ("environments.sums.grpo.steps=2", "sums: unknown key grpo.steps: an environment has"),
        ("environments.sums.data.train=null", "environments.sums: data.train is required"),
        ("environments.tools.reward=math", "environments.tools: an agent returns its own reward"),
        ("environments.tools.eval.samples=2", "tools: the eval settings need data.eval"),
        ("environments.sums.sampling.temperature=1", "temperature is for the whole run"),
        ("environments.sums.sampling.max_new_tokens=0", "sums: sampling.max_new_tokens: should"),
        ("environments.sums.reward=exact", "reward applies to no environment"),
        ("data.train=more.jsonl", "data.train applies to no environment"),
        ("environments=[sums]", "each of environments needs a name"),
    ],
)
def test_a_mistake_names_its_environment(load, override, message):
    with pytest.raises(PacelineError) as error:
        load(override)
    assert message in str(error.value) and "\n" not in str(error.value)


def test_an_entrys_teacher_replaces_the_top_level_one_but_for_its_weight(load):
    top = "teacher={name: org/big, revision: v1, weight: 2}"
    sums, tools = load(top, "environments.tools.teacher=./own").by_environment().values()
    assert (sums.teacher.name, sums.teacher.revision) == ("org/big", "v1")
    assert tools.teacher == TeacherConfig(name=f"{Path.cwd()}/own", weight=2)
    assert (
        load(top, "environments.tools.teacher.name=null").by_environment()["tools"].teacher
        == TeacherConfig()
    )
