"""Keeps the checkpoint with the highest held-out reward, for `eval.keep_best`."""

import logging
import math
from typing import Any

from paceline import storage
from paceline.run_folder import RunFolder, read_jsonl
from trainer_svc.checkpoint.manager import CheckpointManager

log = logging.getLogger(__name__)


class BestCheckpoint:
    """Spares the best checkpoint from deletion, and links to it as `best` in the run folder."""

    def __init__(self, folder: RunFolder, manager: CheckpointManager) -> None:
        """After a resume, the best so far is found again from the metrics."""
        self._folder, self._manager, self._reward = folder, manager, -math.inf
        for row in read_jsonl(folder.metrics):
            self.judge(row["step"], row)

    def judge(self, step: int, scores: dict[str, Any]) -> None:
        """Takes the step's checkpoint, which must be written by now, if it beats all before it."""
        reward, path, link = scores.get("eval/reward"), self._manager.path(step), self._folder.best
        if reward is None or reward <= self._reward or not path.exists():
            return
        self._reward, self._manager.spared = reward, {step}
        partial = link.with_name(f".{link.name}.partial")
        with storage.writing(link):
            partial.unlink(missing_ok=True)
            partial.symlink_to(path.relative_to(link.parent))
            partial.replace(link)
        log.info("Step %d has the best held-out reward so far, %.3g", step, reward)
