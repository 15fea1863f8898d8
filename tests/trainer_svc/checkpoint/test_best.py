from paceline.run_folder import RunFolder
from tests.support.project import write_rows
from trainer_svc.checkpoint.best import BestCheckpoint
from trainer_svc.checkpoint.manager import CheckpointManager


def test_a_resume_finds_the_best_among_the_checkpoints_that_are_left(tmp_path):
    manager = CheckpointManager(folder := RunFolder(tmp_path), keep=1)
    rewards = {0: 0.9, 1: None, 2: -0.5, 3: -0.5}
    write_rows(folder.metrics, [{"step": n, "eval/reward": r} for n, r in rewards.items()])
    for step in 1, 2, 3, 4, 5:
        manager.path(step).mkdir(parents=True)
    best = BestCheckpoint(folder, manager)
    best.judge(4, {"eval/reward": -0.6})
    assert (folder.best.resolve(), manager.spared) == (manager.path(2).resolve(), {2})
    best.judge(5, {"eval/reward": -0.4})
    assert (str(folder.best.readlink()), manager.spared) == ("checkpoints/step_5", {5})
