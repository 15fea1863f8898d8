"""What every kind of environment must do, from the trainer's client to a real worker process."""

import ast
import os
from pathlib import Path

import numpy as np
import pytest

import rollout_svc
import trainer_svc
from paceline.envs.agent import AgentEnvironment
from paceline.envs.registry import ENVIRONMENTS, environment_of
from paceline.envs.single_turn import SingleTurnEnvironment
from paceline.types import Prompt
from tests.rollout_svc.api.test_rollout import ROW, Served
from tests.support.groups import settings

# Each function scores with the id of its process, or with what the row orders.
CODE = """
import json, os, urllib.request

def score(order):
    if order == "raise":
        raise ValueError("as ordered")
    return float(order or os.getpid())

def reward(completions, order):
    return [score(order[0])] * len(completions)

async def agent(row, url):
    body = json.dumps({"model": "policy", "prompt": "a"}).encode()
    headers = {"content-type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"{url}/completions", body, headers)).read()
    return score(row["order"])
"""
SECTIONS = {
    SingleTurnEnvironment: lambda file: {"reward": f"{file}:reward"},
    AgentEnvironment: lambda file: {"reward": [], "agent": {"name": f"{file}:agent"}},
}


@pytest.fixture(params=ENVIRONMENTS)
def kind(request):
    return request.param


@pytest.fixture
def config(kind, tmp_path):
    return settings(**SECTIONS[kind](tmp_path / "user.py"))


def test_a_config_chooses_one_kind_without_importing_the_users_code(kind, config):
    assert [other for other in ENVIRONMENTS if other(config).name] == [kind]
    assert type(environment_of(config)) is kind


def test_the_users_code_can_be_kept_and_compared(config, tmp_path):
    (tmp_path / "user.py").write_text(CODE)
    user_code = environment_of(config).load()
    assert [code.source for code in user_code.code] == [str(tmp_path / "user.py")]
    assert len(user_code.sha256) == 64


@pytest.fixture
async def served(config, models, tmp_path):
    (tmp_path / "user.py").write_text(CODE)
    served = Served()
    await served.start(models(), reward=config.reward, agent=config.agent)
    yield served
    await served.service.close()
    await served.server.stop()


async def test_a_group_is_scored_in_a_worker_and_passes_the_trainers_validation(served):
    group = await served.sampler.sample(Prompt(0, 0, np.int32([1, 20]), ROW | {"order": ""}), 0)
    (pid,) = {completion.reward for completion in group.completions}
    assert len(group.completions) == 8 and pid not in (None, os.getpid())


async def test_a_failure_and_a_veto_are_reported_with_the_completions(served):
    failed = await served.call(row_json='{"prompt": "a", "order": "raise"}')
    assert "as ordered" in failed.reward_error and not failed.reward_error_is_fatal
    assert [completion.HasField("reward") for completion in failed.completions] == [False] * 2
    vetoed = await served.call(row_json='{"prompt": "a", "order": "-inf"}')
    assert [completion.is_vetoed for completion in vetoed.completions] == [True] * 2


def tells_kinds_apart(node):
    if isinstance(node, ast.ImportFrom):
        return node.module in {kind.__module__ for kind in ENVIRONMENTS}
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        return "agent" in ast.unparse(node.test).lower()
    return isinstance(node, ast.Attribute) and node.attr == "agent"


@pytest.mark.parametrize("service", [rollout_svc, trainer_svc])
def test_no_service_tests_for_an_agent(service):
    assert not [
        f"{path}:{node.lineno}"
        for path in Path(service.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if tells_kinds_apart(node)
    ]
