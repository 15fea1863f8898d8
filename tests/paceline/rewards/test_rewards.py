import asyncio
import concurrent.futures

import pytest

from paceline.data import read_rows
from paceline.errors import PacelineError
from paceline.rewards import exact_reward, math_reward, regex_reward
from paceline.rewards.function import SampledGroup
from paceline.rewards.weighted import WeightedReward
from tests.support.groups import settings


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("#### 17\n" + "And then 3 more words. " * 22, "17", 1),
        ("-8", "8", 0),
        ("It costs $12,500.", "12500", 1),
        ("18.00", 18, 1),
        ("7", 7, 1),
        ("so 10-8", "8", 1),
        ("0.00001", 1e-5, 1),
        ("", "0", 0),
        ("9" * 5000, "9", 0),
        ("A: 18", "She makes 9 * 2 = $18 a day.\nA: 18", 1),
        ("The answer is 4", "2 + 2 = 4\n#### 4", 1),
        ("#### Step 1: add\n2 and 3 make 5", "5", 1),
        ("<think>7?</think><answer>12</answer> That took 3 tries.", "12", 1),
        (r"First \boxed{3}, no: \boxed{4}. Page 9", "4", 1),
        (r"\boxed{\dfrac{2}{4}}", r"\frac{1}{2}", 1),
        (r"\boxed{0.5}", r"\frac12", 1),
        (r"\boxed{\frac{1}{3}}", r"\frac{1}{2}", 0),
        (r"So it is $\frac{1}{2}$.", "0.5", 1),
        (r"So it is $\frac{1}{2}$.", "2", 0),
        (r"The answer is \frac{3}{4}.", r"\frac{3}{4}", 1),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", 1),
        (r"#### 2\sqrt{2}", r"\sqrt{8}", 1),
        (r"#### 2\sqrt{2}", "2", 0),
        (r"\boxed{\sqrt{3}}", r"$\sqrt{2}$", 0),
        (r"\boxed{\left[ 1, \infty \right)}", r"[1,\infty)", 1),
        (r"\boxed{(1, \infty)}", r"[1,\infty)", 0),
        (r"\boxed{(3, \frac{\pi}{2})}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        (r"\boxed{(2, 1)}", "(1, 2)", 0),
        ("(1, 2)", "(1,2)", 1),
        (r"\boxed{Evelyn}", r"\text{Evelyn}", 1),
        (r"The answer is Evelyn.", r"\text{Evelyn}", 1),
        (r"\boxed{\text{Carla}}", r"\text{Evelyn}", 0),
        (r"\boxed{\text{dog}}", "god", 0),
        (r"\boxed{god}", "dog", 0),
        (r"\boxed{x = 5}", "5", 1),
        (r"\boxed{5 \text{ cm}}", "5", 1),
        (r"\boxed{(x+1)^2}", r"So we get $\boxed{x^2+2x+1}$.", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_math_compares_final_answers(completion, answer, score):
    assert math_reward([completion], [answer]) == [score]


def test_math_works_off_the_main_thread_and_on_chats():
    chat = [{"role": "assistant", "content": r"\boxed{\sqrt{4}}"}]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(math_reward, [chat], ["2"]).result(60) == [1]


def test_exact():
    texts = [" New  York\n", "<answer>New York</answer>", "new york", "In New York", "7", "007"]
    answers = [*["New York"] * 4, "007", "007"]
    assert exact_reward(texts, answers) == [1, 1, 0, 0, 0, 1]
    assert exact_reward(texts, answers, ignore_case=True)[2] == 1


def test_regex():
    assert regex_reward(["<t>a\nb</t>", "b"], "^<t>.*</t>$") == [1, 0]
    assert regex_reward(["= 1, = 7", "= 7, = 1", "7"], r"= (?P<answer>\d)", [7] * 3) == [1, 0, 0]
    assert regex_reward(["a", "a"], ["a", "b"]) == [1, 0]


FUNCTIONS = """
import asyncio

def lengths(completion_ids, level, **kwargs):
    return [len(ids) * each for ids, each in zip(completion_ids, level)]

def partial(completions):
    return [1, None, float("nan"), float("inf")][: len(completions)]

def shapes(prompts, completions, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("step", trainer_state.global_step)
    log_extra("note", ["text"] * len(prompts))
    return [len(c[0]["content"]) + len(p[0]["content"]) for p, c in zip(prompts, completions)]

def wordy(completions, log_extra):
    log_extra("note", ["\\ud800", "x" * 9000 + "end", [1], None])
    for number in range(50):
        log_extra(f"more {number}", completions)
    return [0] * 4

def has_its_own_loop(completions):
    return asyncio.run(asyncio.sleep(0, [2] * len(completions)))

both_began = asyncio.Barrier(2)

async def meets(completions, **kwargs):
    await asyncio.wait_for(both_began.wait(), 10)
    return [1] * len(completions)

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    right = solution_str == ground_truth
    return {"score": right + bonus + extra_info["index"], "acc": right, "source": data_source}

async def verl_async(solution_str, ground_truth):
    return float(solution_str == ground_truth)

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(a == b) for a, b in zip(solution_strs, ground_truths)]

def singular(prompt, completion): ...
def positional(completions, /): ...
def needs_more(solution_str, method): ...
def too_few(completions): return [1]
"""
ROW = {"prompt": "q", "answer": "b", "level": 10, "data_source": "s", "extra_info": {"index": 100}}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "r.py").write_text(FUNCTIONS)

    def load(*rewards):
        items = [{"name": one} if isinstance(one, str) else one for one in rewards]
        items = [one | {"name": one["name"].replace("r.py", f"{tmp_path}/r.py")} for one in items]
        return WeightedReward(settings(reward=items))

    return load


def scored(reward, row=ROW):
    return asyncio.run(
        reward(SampledGroup(row, ["a", "b", "cc", "d"], [[1], [1, 2], [1], [1]], step=5))
    )


def scores(reward, row=ROW):
    return [(score.reward, score.scores) for score in scored(reward, row)]


def totals(reward):
    return [total for total, _ in scores(reward)]


def test_a_function_without_a_score_is_left_out_and_so_is_a_completion_without_any(load):
    assert totals(load("r.py:partial")) == [1, None, None, None]
    reward = load({"name": "r.py:partial", "weight": 0.35}, {"name": "r.py:lengths", "weight": -1})
    assert scores(reward)[:2] == [(-9.65, {"partial": 1, "lengths": 10}), (-20, {"lengths": 20})]
    assert reward.required_columns == ["level"]


def test_trls_arguments_for_a_chat(load):
    row = {"prompt": [{"role": "user", "content": "four"}]}
    assert scores(load("r.py:shapes"), row)[2] == (6, {"shapes": 6, "shapes/step": 5})


def test_async_rewards_run_together_on_one_loop_and_a_plain_one_may_start_its_own(load):
    reward = load("r.py:meets", "r.py:has_its_own_loop", "r.py:meets")
    assert scores(reward)[0] == (4, {"meets": 1, "has_its_own_loop": 2, "meets_2": 1})


def test_logged_text_is_kept_within_bounds(load):
    assert scored(load("r.py"))[0].extra == {"source": "s"}
    first, second, third, fourth = (s.extra for s in scored(load("r.py:wordy", "r.py:wordy")))
    assert first["note"] == first["wordy_2/note"] == "?" and third["note"] == "[1]"
    assert len(second["note"]) <= 4000 and second["note"].endswith("end")
    assert "note" not in fourth and len(first) == 2 * 16


def test_a_built_in_skips_a_row_with_no_answer(load):
    regex = {"name": "regex", "args": {"pattern": "(?P<answer>.)"}}
    reward = load("math", "exact", regex, "r.py:lengths")
    for row in {"prompt": "q", "level": 2}, {"prompt": "q", "level": 2, "answer": None}:
        assert scores(reward, row)[0] == (2, {"lengths": 2})


def test_some_row_of_each_file_must_have_an_answer(load, tmp_path):
    def read(reward, *files):
        paths = tuple(str(tmp_path / file) for file in files)
        return read_rows(paths, settings().data, reward.required_columns)

    (tmp_path / "some.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "answer": 1}')
    (tmp_path / "none.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "answer": ""}')
    assert [row["answer"] for row in read(load("math"), "some.jsonl")] == [None, 1]
    for reward in "math", {"name": "regex", "args": {"pattern": "(?P<answer>.)"}}:
        with pytest.raises(PacelineError, match=r"none\.jsonl:1: the field 'answer' is missing"):
            read(load(reward), "some.jsonl", "none.jsonl")
    with pytest.raises(PacelineError, match=r"some\.jsonl:1: the field 'answer' is missing"):
        read(load("math", "r.py:verl_async"), "some.jsonl")


def test_verls_signatures(load):
    reward = load({"name": "r.py", "args": {"bonus": 0.5}})
    assert scores(reward)[1] == (101.5, {"compute_score": 101.5, "compute_score/acc": 1})
    assert reward.required_columns == ["answer"]
    assert totals(load("r.py:verl_async")) == totals(load("r.py:verl_batch")) == [0, 1, 0, 0]


def test_built_ins_by_name(load):
    assert totals(load("exact", {"name": "regex", "args": {"pattern": "^.$"}})) == [1, 2, 0, 1]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("maths", "unknown reward 'maths': use math, exact, regex"),
        ("no_such_module:f", "cannot import no_such_module"),
        ("r.py:singular", "must take `completions` (as in TRL) or `solution_str` (as in verl)"),
        ("r.py:positional", "must take its arguments by name"),
        ("r.py:needs_more", "needs 'method'"),
        ({"name": "exact", "args": {"ignorecase": True}}, "has no argument 'ignorecase'"),
        ({"name": "regex", "args": {"pattern": "("}}, "has a bad pattern"),
    ],
)
def test_a_reward_that_could_never_be_called_is_refused_when_it_is_loaded(load, reward, message):
    with pytest.raises(PacelineError) as error:
        load(reward)
    assert message in str(error.value)


def test_a_wrong_number_of_scores_is_an_error(load):
    with pytest.raises(ValueError, match="too_few must return a list of 4 scores"):
        scores(load("r.py:too_few"))
