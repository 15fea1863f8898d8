import json
import subprocess
import sys
import tracemalloc

import hypothesis
import pytest
import yaml
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline.report.charts import MAX_POINTS, Axis, Series
from paceline.report.page import render
from paceline.run_folder import RunFolder, read_jsonl, read_jsonl_backwards
from tests.support.groups import settings
from tests.support.project import write_rows
from tests.support.records import Page, steps

HOSTILE = """</pre></title><script>alert("x")</script><img src=x onerror=alert(1)> &lt; {{ 7 }}"""


def write_run(root, count, text="4", groups=2):
    folder, config = RunFolder(root), settings(grpo={"prompts_per_step": groups, "steps": 10**6})
    config = config.model_dump(mode="json") | {"model": {"name": "/home/someone/tiny"}}
    folder.config.write_text(yaml.safe_dump(config))
    row = {
        "lag/max": 1,
        "lag/mean": 0.5,
        "time/step": 20,
        "time/exposed_generation": 18,
        "tokens/completion": 100,
        "grad_norm": None,
        "mismatch/gen_kl_error/lag_1": 0.0123,
        "mismatch/token_mult_prob_error/lag_1": None,
    }
    numbers = range(1, count + 1)
    write_rows(folder.metrics, [{"step": n, "reward/mean": n / count} | row for n in numbers])
    write_rows(folder.timeline, steps(min(count, 60), [(18, 9)] * groups))
    rollout = {"prompt_id": 0, "prompt": [{"role": "user", "content": text}], "tokens": [1]}
    rollout |= {"completion": text, "finish_reason": "stop"}
    rewards = 1.0, None
    write_rows(
        folder.rollouts, [{"step": n, "reward": r} | rollout for n in numbers for r in rewards]
    )
    return folder


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    folder = write_run(tmp_path, 5, HOSTILE)
    folder.timeline.write_text(folder.timeline.read_text().replace('"a"', '"<script>"'))
    page = Page(html := render(folder))
    assert page.text.count(HOSTILE) == 6  # Two steps, each with a prompt and two completions.
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert "url(" not in html and "someone" not in html


def test_the_command_needs_no_torch_and_takes_a_run_that_is_being_written(tmp_path):
    folder = write_run(tmp_path, 5, "é \ud800")
    for path in folder.metrics, folder.rollouts, folder.timeline:
        path.write_text(path.read_text() + '{"step": 6, "rew')
    command = [sys.executable, "-X", "importtime", "-m", "paceline", "report", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert str(folder.report) in done.stdout and " torch" not in done.stderr
    text = Page(folder.report.read_text("utf-8")).text
    parts = "step 5 of", "0.200 → 1.000", "replicas are the", "0.012", "unscored", "é ?"
    assert [part for part in parts if part not in text] == []


@pytest.mark.parametrize("count", [0, 1])
def test_a_run_that_has_hardly_begun_has_a_page_but_no_verdict(tmp_path, count):
    text = Page(render(write_run(tmp_path, count))).text
    assert "No verdict yet" in text and ("Completions of step 1" in text) == bool(count)


def test_a_run_with_no_timeline_has_a_page(tmp_path):
    (folder := write_run(tmp_path, 5)).timeline.unlink()
    assert "Completions of step 5" in render(folder)


def test_the_policy_and_each_environment_are_charted_where_they_were_logged(tmp_path):
    folder = write_run(tmp_path, 2)
    row = {"entropy": 2, "teacher/kl": 0.5, "kl": None, "eval/env/held/reward": 1}
    row |= {f"env/e{n}/{key}": n for n in range(40) for key in ("reward/mean", "length")}
    write_rows(folder.metrics, [{"step": step} | row for step in (1, 2)])
    text = Page(render(folder)).text
    shown = "Entropy", "KL to the teacher", "held: reward", "e0: reward", "e10: tokens"
    absent = "KL to the reference", "Clipped", "held: tokens", "e11: reward"
    assert [title for title in shown + absent if title in text] == list(shown)


def test_a_long_run_takes_no_more_memory_or_page(tmp_path):
    def cost(count):
        folder = write_run(tmp_path, count)
        tracemalloc.start()
        size, (_, peak) = len(render(folder)), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size, peak

    (size, peak), (long_size, long_peak) = cost(240), cost(240 * 16)
    assert long_size < 1.1 * size and long_peak < 1.2 * peak


def test_huge_steps_and_completions_are_cut(tmp_path):
    html = render(write_run(tmp_path, 2, "start" + "x" * 100_000 + "end", groups=5000))
    assert len(html) < 300_000 and "more groups are not drawn" in html
    assert "startxxx" in html and "xxxend" in html


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("config.yaml", None, "holds no run: it has no config.yaml"),
        ("metrics.jsonl", None, "holds no run: it has no metrics.jsonl"),
        ("config.yaml", "[", "damaged"),
        ("config.yaml", "other: tool", "grpo"),
        ("metrics.jsonl", "[1]\n", "metrics.jsonl is damaged"),
        ("timeline.jsonl", "{\n", "timeline.jsonl is damaged"),
    ],
)
def test_a_folder_that_is_no_run_is_named(tmp_path, name, text, cause):
    folder = write_run(tmp_path, 2)
    (tmp_path / name).write_text(text) if text else (tmp_path / name).unlink()
    with pytest.raises(PacelineError, match=cause):
        render(folder)


def test_merged_steps_keep_their_mean_or_their_peak():
    mean, peak = Series("mean"), Series("peak", peak=True)
    for step in range(10_000):
        mean.add(step, 2 * step)
        peak.add(step, 5 * (step == 4321))
    assert MAX_POINTS / 2 <= len(mean.points) <= MAX_POINTS
    assert all(y == 2 * x for x, y in mean.points) and max(y for _, y in peak.points) == 5


@hypothesis.given(st.floats(-1e30, 0), st.floats(0, 1e30))
def test_an_axis_spans_its_values_with_a_few_ticks(low, high):
    axis = Axis(low, high)
    assert 0 <= axis.at(low) <= axis.at(high) <= 100 and 2 <= len(axis.ticks) <= 8


@pytest.mark.parametrize("sizes", [[], [0], [3, 200_000, 0, 65_524], [65_523] * 3])
@pytest.mark.parametrize("torn", ["", '{"a', " " * 70_000], ids=len)
def test_rows_read_backwards_are_the_whole_rows(tmp_path, sizes, torn):
    rows, path = [{"text": "x" * size} for size in sizes], tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + torn)
    assert list(read_jsonl(path)) == rows == list(read_jsonl_backwards(path))[::-1]
