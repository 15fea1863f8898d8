"""Evaluation beside training, on replicas that stay on the version that is scored."""

import json

import pytest

from tests.support.history import check_history
from tests.support.project import wait_until, write_rows

pytestmark = pytest.mark.slow

REWARD = """
import time
from pathlib import Path

SCORES = {0: 0.9, 2: 0.7, 4: 0.8}

def gated(completion_ids, answer, trainer_state, **columns):
    step = trainer_state.global_step
    if answer[0] != "held out":
        while step == 0 and not Path("open-training").exists():
            time.sleep(0.02)
        return [ids[0] % 2 for ids in completion_ids]
    while step in (2, 4, 6) and not Path(f"open-{step}").exists():
        time.sleep(0.02)
    return [SCORES.get(step, 0.1)] * len(completion_ids)
"""


def test_training_goes_on_while_one_version_is_scored_and_the_best_is_kept(project):
    (project.root / "gated.py").write_text(REWARD)
    write_rows(project.root / "test.jsonl", [{"prompt": n, "answer": "held out"} for n in "123"])
    project.set({
        "data.eval": "test.jsonl",
        "reward": "gated.py:gated",
        "scoring": {"timeout": 300, "workers": 8},
        "grpo.steps": 12,
        "eval": {"every": 2, "keep_best": True},
        "run.keep_checkpoints": 1,
    })  # fmt: skip
    trainer = project.trainer()
    replicas = {name: project.replica("--name", name) for name in "ab"}
    wait_until(lambda: project.serving() == {"a", "b"}, "both replicas")
    (project.root / "open-training").touch()

    def left_behind(version):
        """Returns the replica that stays on `version`, once the next evaluation is due."""

        def found():
            by_version = {one.version: one.name for one in project.status().replicas}
            return version + 2 in by_version and by_version.get(version)

        return wait_until(found, f"two steps after version {version}")

    # Each evaluation ends late, so its replica has to catch up before one can be spared again.
    left_behind(2)
    assert project.step == 1  # Later rows wait for the scores of step 2.
    (project.root / "open-2").touch()
    left_behind(4)
    (project.root / "open-4").touch()
    replicas[left_behind(6)].kill()
    (project.root / "open-6").touch()
    assert "Step 6 cannot be evaluated" in trainer.finish()

    check_history(project)
    scores = {row["step"]: row["eval/reward"] for row in project.metrics() if "eval/reward" in row}
    assert [scores.get(step) for step in (0, 2, 4, 6, 8, 12)] == pytest.approx(
        [0.9, 0.7, 0.8, None, 0.1, 0.1]
    )
    assert json.loads((project.folder.best / "checkpoint.json").read_text())["step"] == 4
    assert [path.name for path in project.folder.steps_saved()] == ["step_4", "step_12"]
