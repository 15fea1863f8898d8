import functools
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pytest

from paceline import images
from paceline.data import read_rows
from paceline.errors import PacelineError
from paceline.plugins.closures import Closures
from paceline.plugins.loader import load_function
from paceline.rewards.function import metric_names
from paceline.script.arguments import config_of

ROWS = [
    {"prompt": [{"role": "user", "content": "é?"}], "answer": "007", "level": 1},
    {"prompt": [{"role": "user", "content": "2", "name": "x"}], "answer": "2", "level": 2},
]


@pytest.fixture
def closures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "closures").mkdir()
    return Closures(tmp_path / "closures")


@pytest.fixture
def configure(closures):
    def configure(source=None, **sections):
        usual = {"model": "./model", "data": "train.jsonl", "reward": "math"}
        return config_of(usual if source is None else source, sections, closures)

    return configure


def rows_of(config):
    return list(read_rows(config.data.train, config.data))


@pytest.mark.parametrize(
    "given",
    [
        lambda: ROWS,
        lambda: {"train": tuple(ROWS), "shuffle": False},
        lambda: [row | {"level": np.int64(row["level"])} for row in ROWS],
        lambda: datasets.Dataset.from_list(ROWS),
        lambda: datasets.Dataset.from_list(ROWS[::-1] * 2).select([1, 0]).with_format("numpy"),
        lambda: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)),
    ],
)
def test_rows_are_read_as_they_were_given(configure, given):
    assert rows_of(configure(data=given())) == ROWS


def test_a_transform_applies(configure):
    data = datasets.Dataset.from_dict({"n": [1, 2]})
    data.set_transform(lambda batch: {"prompt": [f"{n}?" for n in batch["n"]]})
    assert [row["prompt"] for row in rows_of(configure(data=data))] == ["1?", "2?"]


def test_an_image_may_be_an_object_or_a_path_from_the_working_directory(configure):
    picture = PIL.Image.new("RGB", (2, 1), (1, 2, 3))
    picture.save("dot.png")
    config = configure(data=[{"prompt": "?", "image": image} for image in (picture, "dot.png")])
    for row in rows_of(config):
        assert images.Image.open(row["image"], lambda *size: size).rgb == picture.tobytes()


def test_other_rows_replace_no_file_of_the_run(configure):
    first, second = (configure(data=rows, run={"dir": Path("demo")}) for rows in (ROWS, ROWS[:1]))
    assert Path(first.data.train).parent == Path("demo/data").absolute()
    assert (len(rows_of(first)), len(rows_of(second))) == (2, 1)


def test_sections_replace_keys_of_a_file(configure, tmp_path):
    (path := tmp_path / "sub/sums.yaml").parent.mkdir()
    path.write_text("model: {name: m}\ndata: {train: a.csv}\nreward: math\ngrpo: {max_lag: 3}")
    config = configure(path, grpo={"steps": 2}, data={"eval": ROWS})
    assert (config.grpo.steps, config.grpo.max_lag) == (2, 3)
    assert config.data.train == str(tmp_path / "sub/a.csv")
    assert Path(config.data.eval).parent == config.run.dir / "data" == tmp_path / "runs/sums/data"


def test_each_environment_may_have_its_own_rows_and_functions(configure):
    async def play(row, url):
        return 1.0

    def brief(completions, limit):
        return [len(text) < limit for text in completions]

    rewards = [lambda **_: [], {"name": functools.partial(brief, limit=3), "weight": 2}, "exact"]
    entries = [
        {"name": "a", "data": ROWS, "reward": rewards},
        {"name": "b", "data": {"train": ROWS[:1]}, "agent": play},
    ]
    views = configure({"model": "m"}, environments=entries).by_environment()
    assert metric_names(views["a"].reward) == ["lambda", "brief", "exact"]
    assert views["b"].agent.name.endswith(":play")
    assert [len(rows_of(view)) for view in views.values()] == [2, 1]


def test_only_a_process_that_is_handed_the_closures_gets_them(configure, closures):
    secret = "".join(["key", "123"])
    config = configure(reward=lambda: secret)
    assert secret not in config.model_dump_json()
    name = config.reward[0].name
    with pytest.raises(PacelineError, match=r"lambda: it was given to paceline\.train"):
        load_function(name, "reward")
    code = f"from paceline.plugins.loader import *; print(load_function({name!r}, '')[0]())"
    command = ["env", *map("=".join, closures.env.items()), sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True, timeout=60).strip() == secret


class Loaded:
    def save_pretrained(self, folder):
        raise AssertionError


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"model": Loaded()}, "model.name: other processes load the model"),
        ({"data": []}, "data.train has no rows"),
        ({"data": ["What is 2 + 2?"]}, 'write a prompt as {"prompt": text}'),
        ({"data": iter(ROWS)}, "a list of rows, not a list_iterator"),
        ({"data": [{"prompt": "?", "tags": {1}}]}, "a set is not JSON"),
        ({"reward": lambda lock=threading.Lock(): 0}, "lambda runs in another process.*lock"),  # noqa: B008
        ({"grpo": {"step": 2}}, "did you mean grpo.steps"),
    ],
)
def test_bad_input_names_its_cause(configure, sections, cause):
    with pytest.raises(PacelineError, match=cause):
        configure(**sections)
