"""Shows a line a step, a live bar on a terminal, and a summary, while a run trains."""

import json
import shlex
import statistics
import time
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from paceline.config import Config
from paceline.launch.child import Tail
from paceline.launch.local import Screen
from paceline.report.pace import measure, recent_rows
from paceline.report.verdict import diagnose
from paceline.run_folder import RunFolder
from paceline.v1 import trainer_pb2

_RECENT = 20
_SUMMARISED = {
    "held-out reward": "eval/reward",
    "training reward": "reward/mean",
    "held-out KL": "eval/teacher/kl",
    "teacher KL": "teacher/kl",
}


class Display(Screen):
    """Shows the launcher's messages and the run's progress on stdout."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder, self._began = config, folder, time.monotonic()
        self._console = Console(highlight=False, markup=False, soft_wrap=True, force_jupyter=False)
        text = TextColumn("{task.description}")
        columns = SpinnerColumn(), BarColumn(), MofNCompleteColumn(), text
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task("starting", total=config.grpo.steps)
        self._total = config.grpo.steps
        self._rows: Tail | None = None
        self._steps: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        self.say(f"Training {self._config.model.name} in {self._folder.root}")
        self.say(f"Completions have up to {self._config.longest_completion:,} tokens")
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def refresh(self, status: trainer_pb2.GetStatusResponse | None) -> None:
        # Only a trainer that has a version has cut the file back to its checkpoint.
        if status and status.HasField("version"):
            if not self._rows:
                is_resumed = self._config.run.resume and status.version > 0
                self._rows = Tail(self._folder.metrics, from_start=not is_resumed)
                if is_resumed:
                    self.say(f"Resuming from step {status.version}")
            serving = sum(replica.HasField("version") for replica in status.replicas)
            doing = f"{serving} serving" if serving else "waiting for a replica"
            self._total = status.steps  # Only the trainer knows how many `grpo.epochs` make.
            self._bar.update(
                self._task, completed=status.version, total=status.steps, description=doing
            )
        for line in self._rows.read().splitlines() if self._rows else []:
            self.show_row(json.loads(line))

    def show_row(self, row: dict[str, Any]) -> None:
        self.say(self._describe(row))

    def summarise(self) -> None:
        rows = self._folder.read_metrics()
        steps = [row for row in rows if row["step"]]
        tokens = sum(row["tokens/completion"] for row in steps)
        self.say(f"\nFinished {len(steps)} steps in {_clock(time.monotonic() - self._began)}")
        for label, key in _SUMMARISED.items():
            if values := [row[key] for row in rows if key in row]:
                self.say(f"  {label:<16} {values[0]:.3f} -> {values[-1]:.3f}")
        self.say(f"  {'tokens':<16} {tokens:,}, at {_rate(steps):,.0f} a second")
        self.say(f"  {'largest lag':<16} {max(row['lag/max'] for row in steps)}")
        self.say(f"  {'model':<16} {self._folder.model}")
        if all(row["reward/flat_groups"] == 1 and "teacher/kl" not in row for row in steps):
            self.say("\nwarning: no group's rewards differed, so the model learned nothing")
        if pace := measure(recent_rows(self._folder), self._config.grpo):
            verdict = diagnose(pace, self._config.grpo)
            self.say(
                f"\n{verdict.headline}. The trainer was busy {pace.trainer_busy:.0%} of the time, "
                f"and the replicas {pace.replicas_busy:.0%}.\n{verdict.advice}"
            )
        self.say(f"\nFor charts, run: paceline report {shlex.quote(str(self._folder.root))}")

    def _describe(self, row: dict[str, Any]) -> str:
        total = self._total
        parts = [f"step {row['step']:>{len(str(total))}}/{total}"]
        if row["step"]:
            self._steps = [*self._steps[1 - _RECENT :], row]
            left = statistics.fmean(r["time/step"] for r in self._steps) * (total - row["step"])
            names = {"reward": "reward/mean", "teacher KL": "teacher/kl"}
            scores = [f"{name} {row[key]:.3f}" for name, key in names.items() if key in row]
            parts += [
                *(scores or ["unscored"]),
                f"lag {row['lag/max']}",
                f"{_rate(self._steps):,.0f} tokens/s",
                f"{_clock(left)} left",
            ]
        if "eval/reward" in row:
            parts.append(f"held-out reward {row['eval/reward']:.3f}")
        if "eval/teacher/kl" in row:
            parts.append(f"held-out KL {row['eval/teacher/kl']:.3f}")
        return "  ".join(parts)


def _rate(rows: list[dict[str, Any]]) -> float:
    """Returns total tokens over total time. Steps come in bursts, so a mean of rates flatters."""
    return sum(row["tokens/completion"] for row in rows) / sum(row["time/step"] for row in rows)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
