"""A reward that is edited while its run goes on."""

import pytest


@pytest.mark.slow
def test_a_replica_that_joins_after_an_edit_scores_as_the_run_began(project):
    trainer = project.trainer("grpo.steps=2")
    assert project.address
    (project.root / "reward.py").write_text("def parity(completions): return [9] * 4")
    project.replica()
    trainer.finish()
    assert {row["reward"] for row in project.rollouts()} <= {0.35, 1.35}
