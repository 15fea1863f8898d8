"""Loading users' code, and keeping it as it was when the run began."""

import hashlib
import json
import shutil
import sys

import pytest

from paceline.envs.registry import environment_of
from paceline.errors import PacelineError
from paceline.plugins import kept_code, loader
from paceline.plugins.kept_code import KEPT
from paceline.plugins.loader import load_function
from paceline.rewards.errors import RewardError
from paceline.rewards.function import SampledGroup
from rollout_svc.envs.reward_pool import RewardPool
from tests.support.groups import settings
from trainer_svc.run_state import RunState


@pytest.fixture(autouse=True)
def restart(tmp_path, monkeypatch):
    """Returns a function that makes this process forget what it has loaded, as a new one has."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def restart():
        for name in KEPT.modules:
            sys.modules.pop(name, None)
        KEPT.modules.clear()
        KEPT.inherited.clear()
        loader._load.cache_clear()

    restart()
    yield restart
    restart()


@pytest.fixture
def write(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def value(spec):
    return load_function(spec, "reward")[0]()


F = "\ndef f(): return N\n"


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("p/r.py", {"p/__init__.py": "", "p/n.py": "N = 7", "p/r.py": "from .n import N" + F}),
        ("p/r.py", {"p/__init__.py": "N = 7", "p/r.py": "from . import N" + F}),
        ("p/r.py", {"p/n.py": "N = 7", "p/r.py": "def f():\n from .n import N\n return N"}),
        ("p/__init__.py", {"p/n.py": "N = 7", "p/__init__.py": "from .n import N" + F}),
        ("p/q/r.py", {"p/__init__.py": "", "p/n.py": "N = 7", "p/q/r.py": "from ..n import N" + F}),
        ("p-1.0/r.2.py", {"p-1.0/__init__.py": "N = 7", "p-1.0/r.2.py": "from . import N" + F}),
        ("s/p/r.py", {"s/p/__init__.py": "N = 7", "s/p/r.py": "from p import N" + F}),
        ("p/r.py", {"p/__init__.py": "1 / 0", "p/n.py": "N = 7", "p/r.py": "from n import N" + F}),
    ],
)
def test_a_file_inside_a_package_finds_its_imports(write, path, files):
    write(files)
    assert value(f"{path}:f") == 7


def test_relative_and_absolute_imports_give_one_module(write):
    text = "import p.n\nfrom . import n\nN = n is p.n"
    write({"p/__init__.py": "", "p/n.py": "", "p/r.py": text + F})
    assert value("p/r.py:f")


def test_two_packages_may_share_a_name(write):
    for folder in "ab":
        write({f"{folder}/p/__init__.py": "", f"{folder}/p/n.py": f"N = {folder!r}"})
        write({f"{folder}/p/r.py": "from .n import N" + F})
    assert (value("a/p/r.py:f"), value("b/p/r.py:f")) == ("a", "b")


def test_a_package_may_have_the_name_of_an_installed_one(write):
    text = "import json\nfrom .decoder import N\nN = json.dumps(N)"
    write({"json/__init__.py": "", "json/decoder.py": "N = 7", "json/r.py": text + F})
    assert value("json/r.py:f") == "7" and sys.modules["json"] is json


def test_a_file_is_never_given_another_files_neighbour(write):
    for folder in "ab":
        write({f"{folder}/n.py": f"N = {folder!r}", f"{folder}/r.py": "from n import N" + F})
    value("a/r.py:f")
    with pytest.raises(PacelineError, match=r"b/n\.py and .*a/n\.py are imported as n"):
        value("b/r.py:f")


def test_the_digest_of_a_single_file_is_that_of_its_bytes(write):
    write({"r.py": (text := "import json, numpy, paceline.rewards" + F), "unused.py": ""})
    assert load_function("r.py:f", "")[1].sha256 == hashlib.sha256(text.encode()).hexdigest()


def test_a_new_process_gets_an_edited_neighbour_and_another_digest(write, restart):
    write({"r.py": "from n import N" + F, "n.py": "N = 7"})
    before = load_function("r.py:f", "reward")[1].sha256
    write({"n.py": "N = 8"})
    restart()
    assert value("r.py:f") == 8 and load_function("r.py:f", "reward")[1].sha256 != before


REWARD = """
import importlib, os, pathlib
from .first import FIRST

by_name = importlib.import_module(".named", __package__)

def f(completions):
    if completions == ["crash"]:
        os._exit(1)
    from . import late
    data = int(pathlib.Path(__file__).with_name("data.txt").read_text())
    return [FIRST + by_name.NAMED + late.LATE + data]
"""
PACKAGE = {
    "p/__init__.py": "",
    "p/r.py": REWARD,
    "p/first.py": "FIRST = 1",
    "p/named.py": "NAMED = 20",
    "p/late.py": "LATE = 300",
    "p/data.txt": "4000",
}
EDITS = {name: "this is no Python" for name in PACKAGE if name.endswith(".py")}


async def score(reward_pool, text=""):
    try:
        return (await reward_pool.call(SampledGroup({"prompt": ""}, [text], [[1]])))[0][0]
    finally:
        reward_pool.close()


@pytest.mark.parametrize("reward", ["p/r.py:f", "p.r:f"])
async def test_a_restarted_worker_keeps_the_code_that_the_first_read(write, reward):
    write(PACKAGE)
    config = settings(reward=reward)
    reward_pool = RewardPool(config, environment_of(config).load().sha256)
    with pytest.raises(RewardError, match="died"):
        await score(reward_pool, "crash")
    write(EDITS)
    assert await score(reward_pool) == 4321


async def test_a_later_replica_takes_the_code_from_the_run_folder(write, tmp_path):
    write(PACKAGE)
    config = settings(reward="p/r.py:f")
    sha256 = environment_of(config).load().sha256
    for name in EDITS:
        (tmp_path / name).unlink()
    RunState(config)
    assert await score(RewardPool(config, sha256, kept_code.load(config.run.dir))) == 4321


async def test_another_rank_takes_the_loss_from_the_run_folder(write, restart, tmp_path):
    write({"p/loss.py": "from n import N" + F, "p/n.py": "N = 7"})
    RunState(config := settings(algorithm={"loss": "p/loss.py:f"}))
    shutil.rmtree(tmp_path / "p")
    restart()
    KEPT.inherit(kept_code.load(config.run.dir))
    assert value("p/loss.py:f") == 7


def test_a_copy_that_is_not_the_trainers_is_not_used(write, tmp_path):
    write({"a.py": F, "b.py": F})
    sha256 = kept_code.save(tmp_path, [load_function("a.py:f", "reward")[1]])
    assert kept_code.load(tmp_path, sha256)
    kept_code.save(tmp_path, [load_function("b.py:f", "reward")[1]])
    assert not kept_code.load(tmp_path, sha256)
