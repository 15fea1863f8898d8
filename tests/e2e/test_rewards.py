"""Rewards in whole runs."""

import pytest


@pytest.mark.slow
def test_a_replica_that_joins_after_an_edit_scores_as_the_run_began(project):
    trainer = project.trainer("grpo.steps=2")
    assert project.address
    (project.root / "reward.py").write_text("def parity(completions): return [9] * 4")
    project.replica()
    trainer.finish()
    assert {row["reward"] for row in project.rollouts()} <= {0.35, 1.35}


@pytest.mark.slow
def test_a_reward_for_chats_stops_the_run_before_its_first_step_until_it_gets_them(project):
    reward = "def parity(completions): return [len(c[0]['content']) for c in completions]"
    (project.root / "reward.py").write_text(reward)
    project.set({"data.system_prompt": "a", "grpo.steps": 1})
    assert "scoring.completions=chat" in project.train().finish(1)
    assert not project.step
    project.train("scoring.completions=chat").finish()
    assert all(row["reward"] == len(row["completion"]) for row in project.rollouts())
