"""Trains one arm with one seed, as a command of its own, and records what it learnt."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.learning import arms
from benchmarks.learning.accuracy import score_folder
from paceline.run_folder import RunFolder
from paceline.storage import write_atomically

TRL = [sys.executable, "-m", "benchmarks.learning.trl_run"]
KEPT_METRICS = (
    "step",
    "eval/reward",
    "reward/mean",
    "tokens/completion",
    "entropy",
    "clip_fraction",
    "lag/mean",
    "time/step",
    "time/exposed_generation",
    "mismatch/token_mult_prob_error",
    "mismatch/token_mult_prob_error/fresh",
)


@dataclass
class Run:
    """Names a run and its files."""

    arm: str
    seed: int
    steps: int
    lr: float
    overrides: list[str]
    work: Path
    results: Path

    def __post_init__(self) -> None:
        self.name = f"{self.arm}-seed-{self.seed}"
        self.folder = self.work / self.name
        self.log = self.folder / "output.log"
        self.result = self.results / f"{self.name}.json"
        self.settings = {"steps": self.steps, "lr": self.lr, "overrides": self.overrides}

    def is_done(self) -> bool:
        """Returns whether its result is there. One of other settings is never overwritten."""
        if not self.result.exists():
            return False
        if (found := json.loads(self.result.read_text())["settings"]) != self.settings:
            raise SystemExit(f"{self.result} is of a run with {found}: name other --results")
        return True

    def train(self, model: Path) -> float | None:
        """Returns the seconds that the whole command took, or None if it failed."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        arm = arms.ARMS[self.arm]
        config = arms.write_config(self.folder, model, arm, self.seed, self.steps, self.lr)
        program = TRL if self.arm == arms.PEER else [*harness.PACELINE, "train"]
        command, began = [*program, str(config), *arm.overrides, *self.overrides], time.monotonic()
        with self.log.open("w") as log:
            status = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT).returncode
        return None if status else time.monotonic() - began

    def record(self, pretraining: dict[str, Any], seconds: float, is_timed: bool) -> None:
        """Scores the final model, and writes the result."""
        folder = RunFolder(self.folder / "run")
        rows = folder.read_metrics()
        result = {
            "arm": self.arm,
            "seed": self.seed,
            "settings": self.settings,
            "hardware": harness.hardware(),
            "pretraining": pretraining,
            "is_timed": is_timed,
            "command_seconds": round(seconds, 1),
            "final": score_folder(folder.model),
            "rows": [{key: row[key] for key in KEPT_METRICS if key in row} for row in rows],
        }
        self.results.mkdir(parents=True, exist_ok=True)
        write_atomically(self.result, json.dumps(result))
        curve = " ".join(f"{row['eval/reward']:.2f}" for row in rows if "eval/reward" in row)
        print(f"{self.name}, in {seconds:.0f} s: {curve}", flush=True)
