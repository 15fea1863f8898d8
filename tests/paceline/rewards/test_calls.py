"""What rewards are given, and how their scores are combined."""

import asyncio
import dataclasses
import json
import math

import pytest

from paceline.checks.preflight import check_inputs
from paceline.config import Config
from paceline.envs.registry import environment_of
from paceline.errors import PacelineError
from paceline.plugins.loader import load_function
from paceline.rewards.function import SampledGroup
from paceline.rewards.shapes import ShapeError
from paceline.rewards.veto import VETO, with_vetoes_last
from paceline.rewards.weighted import WeightedReward
from tests.support.groups import completion, group, micro_batches, settings

INF, NAN = math.inf, math.nan
CHAT = [{"role": "user", "content": "q"}]


@pytest.fixture
def totals(tmp_path):
    (tmp_path / "r.py").write_text("def given(completions, scores): return list(map(eval, scores))")

    def totals(*functions):
        """Takes a weight and the scores for each function."""
        name = f"{tmp_path}/r.py:given"
        rewards = [
            {"name": name, "weight": weight, "args": {"scores": list(map(spelled, scores))}}
            for weight, scores in functions
        ]
        count = len(functions[0][1])
        reward = WeightedReward(settings(reward=rewards))
        found = asyncio.run(reward(SampledGroup({"prompt": "q"}, ["a"] * count, [])))
        assert all(math.isfinite(score) for one in found for score in one.scores.values())
        return with_vetoes_last([one.reward for one in found])

    def spelled(score):
        return "None" if score is None else f"float('{score}')"

    return totals


@pytest.mark.parametrize(
    ("functions", "expected"),
    [
        ([(1, [1, 0, 1]), (1, [-INF, -0.5, -0.5])], [-1.5, -0.5, 0.5]),
        ([(1, [-INF, 0, 5])], [-5, 0, 5]),
        ([(1, [-INF, 1, 1])], [0, 1, 1]),
        ([(1, [9, 0, 1]), (-1, [-INF, 0, 0])], [-1, 0, 1]),
        ([(1, [9, 0, 1]), (-1, [INF, 0, 0])], [-1, 0, 1]),
        ([(1, [INF, 0, 1]), (1, [-INF, 0, 0])], [-1, 0, 1]),
        ([(1, [NAN, None, 1]), (1, [-INF, -INF, 0])], [0, 0, 1]),
        ([(1, [9, 0, 1]), (2, [-1.7e308, 0, 0])], [-1, 0, 1]),
        ([(1, [9, 0, 1]), (1e300, [-1e99, 0, 0])], [-1, 0, 1]),
        ([(1, [1, 0]), (1, [-INF, -INF])], [None, None]),
    ],
)
def test_a_vetoed_completion_ranks_last(totals, functions, expected):
    assert totals(*functions) == expected


def test_a_function_of_weight_zero_neither_vetoes_nor_scores(totals):
    assert totals((1, [-1, -2, None]), (0, [-INF, 1, 1])) == [-1, -2, None]


@pytest.mark.parametrize("missing", [None, NAN])
@pytest.mark.parametrize(("weight", "score"), [(1, -2), (-1, 2)])
def test_a_missing_score_does_not_spare_a_completion_a_penalty(totals, missing, weight, score):
    assert totals((1, [0, 1, 0]), (weight, [missing, score, score])) == [None, -1, -2]


def test_a_missing_score_is_otherwise_left_out(totals):
    assert totals((1, [1, 0]), (1, [None, 2]), (-1, [None, None])) == [1, 2]


def test_an_agent_can_veto(tmp_path):
    (tmp_path / "a.py").write_text("async def run(row, url): return float(url)")
    agent = environment_of(settings(reward=[], agent={"name": f"{tmp_path}/a.py:run"})).load()
    assert [e.reward for e in agent({}, ["-inf", "inf", "nan", "2"])] == [VETO, None, None, 2]


@pytest.mark.parametrize(
    ("returned", "reward", "scores"),
    [
        ({"right": True, "brief": 0.5, "tools": None}, 1.5, {"right": 1, "brief": 0.5}),
        ({"reward": 1, "turns": 7}, 1, {"reward": 1, "turns": 7}),
        ({"reward": None, "turns": 7}, None, {"turns": 7}),
        ({"right": 1, "safe": -INF}, VETO, {"right": 1}),
        ({}, None, {}),
    ],
)
def test_an_agent_takes_args_and_may_name_its_rewards(tmp_path, returned, reward, scores):
    (tmp_path / "a.py").write_text("async def run(row, url, key): return row[key]")
    agent = {"name": f"{tmp_path}/a.py:run", "args": {"key": "k"}}
    (result,) = environment_of(settings(reward=[], agent=agent)).load()({"k": returned}, ["url"])
    assert (result.reward, result.scores) == (reward, scores)
    with pytest.raises(PacelineError, match=r"agent\.args: missing a required argument: 'key'"):
        environment_of(settings(reward=[], agent=agent | {"args": {}})).load()


def test_a_veto_stays_last_under_the_length_penalty():
    vetoed = dataclasses.replace(completion([5], -1), is_vetoed=True)
    (pack,) = micro_batches(
        [group([1], [vetoed, completion([5] * 8, 0), completion([5], 0)])],
        sampling={"max_new_tokens": 8},
        algorithm={"overlong_zone": 0.5, "overlong_penalty": 5},
    )
    assert pack.advantages[0] < pack.advantages[1] < pack.advantages[2]


@pytest.fixture
def make_reward(tmp_path):
    def make_reward(expression, shape="auto", prefix=""):
        """Returns a reward that scores each completion `c` of the prompt `p`, and its calls."""
        (path := tmp_path / "r.py").write_text(
            f"{prefix}def f(prompts, completions, **columns):\n"
            "    f.calls.append((prompts, completions, columns))\n"
            f"    return [{expression} for p, c in zip(prompts, completions)]\n"
            "f.calls = []\n"
        )
        config = Config(
            model={"name": "unused"},
            data={"train": "unused", "system_prompt": "Be brief."},
            reward=f"{path}:f",
            scoring={"completions": shape},
        )
        reward, function = WeightedReward(config), load_function(f"{path}:f", "reward")[0]
        return lambda group: asyncio.run(reward(group)), function.calls

    return make_reward


def sampled(prompt="q", texts=("ab", "c"), **columns):
    return SampledGroup({"prompt": prompt, **columns}, list(texts), [[1]] * len(texts))


@pytest.mark.parametrize("prompt", ["q", CHAT])
def test_the_chat_shape_has_the_system_prompt(make_reward, prompt):
    reward, calls = make_reward("1", "chat")
    reward(sampled(prompt))
    ((prompts, completions, _),) = calls
    assert prompts[0] == [{"role": "system", "content": "Be brief."}, *CHAT]
    assert completions[0] == [{"role": "assistant", "content": "ab"}]


def test_the_text_shape_gives_strings_for_a_chat(make_reward):
    reward, calls = make_reward("1", "text")
    reward(sampled(CHAT))
    assert calls[0][:2] == (["q", "q"], ["ab", "c"])


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize("texts", [["ab", "c"], ["", ""]])
@pytest.mark.parametrize(
    "expression",
    ["len(c[0]['content'])", "len(c[-1].get('content'))", "len(p[-1]['role'])", "len({**c[0]})"],
)
def test_a_reward_for_chats_that_gets_text_names_the_setting(
    make_reward, expression, texts, prefix
):
    with pytest.raises(ShapeError, match=r"scoring\.completions=chat"):
        make_reward(expression, prefix=prefix)[0](sampled(texts=texts))


def test_a_reward_for_text_that_gets_chats_names_the_setting(make_reward):
    with pytest.raises(ShapeError, match=r"scoring\.completions=text"):
        make_reward("len(c.split())")[0](sampled(CHAT))


@pytest.mark.parametrize(
    ("expression", "error", "count"),
    [
        ("1 / 0", ZeroDivisionError, 1),
        ("None + 1", TypeError, 1),
        ("c[-1] == '.'", IndexError, 2),
        ("'a busy judge'['score'] if len(f.calls) == 1 else 1", TypeError, 2),
        ("'a broken judge'[c]", TypeError, 3),
    ],
)
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_no_other_fault_is_blamed_on_the_shape(make_reward, expression, error, count):
    reward, calls = make_reward(expression)
    with pytest.raises(error):
        reward(sampled(texts=["ab", ""]))
    assert len(calls) == count


def test_a_column_that_the_reward_never_names_leaves_truncated_alone(make_reward):
    reward, calls = make_reward("1")
    reward(dataclasses.replace(sampled(truncated="no"), truncated=[True, False]))
    assert calls[0][2]["truncated"] == [True, False]


def check(folder, reward, row, **sections):
    (rows := folder / "rows.jsonl").write_text(json.dumps({"prompt": "q", "answer": 1} | row))
    data = {"train": str(rows), "eval": str(rows)}
    check_inputs(Config(model={"name": "unused"}, data=data, reward=reward, **sections))


@pytest.mark.parametrize("name", ["truncated", "begins_in_thinking"])
@pytest.mark.parametrize("rest", ["{}): ...", "**columns): columns['{}']"])
def test_a_column_that_could_be_taken_for_an_argument_is_refused(tmp_path, name, rest):
    (tmp_path / "r.py").write_text("def f(completions, " + rest.format(name))
    with pytest.raises(PacelineError, match=f"column '{name}' .* rename the column"):
        check(tmp_path, f"{tmp_path}/r.py:f", {name: True})


def test_an_unknown_name_to_pass_on_is_refused(tmp_path):
    with pytest.raises(PacelineError, match="'maths': use one of math, math_2, total"):
        check(tmp_path, ["math", "math"], {}, eval={"pass_on": "maths"})
