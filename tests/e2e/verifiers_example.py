"""`make test-verifiers` trains on the real verifiers, which has a Python environment of its own."""

import os
import re
import shutil

from tests.conftest import ROOT
from tests.e2e.test_agents import TEMPLATE
from tests.support.project import Process


def test_the_example_trains_on_the_tasksets_own_rewards(project):
    folder = shutil.copytree(
        ROOT / "examples/verifiers", project.root / "v", ignore=shutil.ignore_patterns("*.sock")
    )
    command = [os.environ["VERIFIERS_PYTHON"], folder / "bridge.py", "sums"]
    bridge = Process(command, project.root / "bridge.out", folder, {"PYTHONPATH": ""}, cold=True)
    project.processes.append(bridge)
    bridge.wait_for("Serving 36 tasks")
    (project.root / "chat.jinja").write_text(TEMPLATE)
    del project.settings["reward"]
    project.set({"model.chat_template": "chat.jinja", "data.train": "v/tasks.jsonl"})
    project.set({"agent.name": "v/agent.py:play", "agent.workers": 1, "grpo.steps": 1})
    project.train().finish()

    rollouts = project.rollouts()
    assert len(rollouts) == 8
    for rollout in rollouts:
        asked, replied = (message["content"] for message in rollout["messages"])
        total = sum(map(int, re.findall(r"\d", asked)))
        right, brief = re.findall(r"\d+", replied)[-1:] == [str(total)], len(replied.strip()) < 20
        assert asked == rollout["prompt"]
        assert rollout["rewards"] == {"right": right, "brief": brief, "reward": right + 0.2 * brief}
        assert rollout["reward"] == right + 0.2 * brief
