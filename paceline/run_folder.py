"""Where a run keeps what it writes."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def address(self) -> Path:
        return self.root / "address"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def rollouts(self) -> Path:
        return self.root / "rollouts.jsonl"

    @property
    def timeline(self) -> Path:
        return self.root / "timeline.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def model(self) -> Path:
        return self.root / "model"

    def log(self, process: str) -> Path:
        return self.root / "logs" / f"{process}.log"

    def steps_saved(self) -> list[Path]:
        """The checkpoints, oldest first."""
        found = (p for p in self.checkpoints.glob("step_*") if p.name[5:].isdecimal())
        return sorted(found, key=lambda path: int(path.name[5:]))

    def check_unused(self) -> None:
        """A folder counts as used once it holds results: a failed start leaves none."""
        has_rows = any(p.exists() and p.stat().st_size for p in (self.metrics, self.rollouts))
        if has_rows or self.model.exists() or self.steps_saved():
            raise PacelineError(
                f"{self.root} holds a run: continue it with run.resume=true, or set another run.dir"
            )

    def create(self) -> None:
        try:
            self.log("trainer").parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PacelineError(f"run.dir: cannot create {self.root}: {error.strerror}") from None

    def read_metrics(self) -> list[dict[str, Any]]:
        """The whole rows written so far."""
        text = self.metrics.read_text("utf-8") if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, "utf-8")
    os.replace(partial, path)
