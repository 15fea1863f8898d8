"""Turns the results of runs into curves of accuracy against steps and seconds."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.learning.arms import ARMS
from benchmarks.learning.workload import EVAL_EVERY

Result = dict[str, Any]

UNTIMED = 4
"""This many steps after an evaluation are not timed, as sampling may have run ahead during it."""


def seconds_at_evaluations(rows: list[dict[str, Any]], steps: int) -> list[float]:
    """Returns a run's clock. An untimed step costs the mean of the timed ones that follow it."""
    times = {row["step"]: row["time/step"] for row in rows if row["step"]}
    intervals = (
        EVAL_EVERY * fmean(times[start + step] for step in range(UNTIMED + 1, EVAL_EVERY + 1))
        for start in range(0, steps, EVAL_EVERY)
    )
    return list(itertools.accumulate(intervals, initial=0.0))


def first_reached(goal: float, places: list[float], accuracies: list[float]) -> float | None:
    """Returns the place at which a line through the points first reaches `goal`, if it does."""
    if accuracies[0] >= goal:
        return places[0]
    for (before, low), (after, high) in itertools.pairwise(zip(places, accuracies, strict=True)):
        if high >= goal:
            return before + (after - before) * (goal - low) / (high - low)
    return None


@dataclass
class Curve:
    """Holds an arm's runs, and their figures at each evaluation."""

    label: str
    runs: list[Result]

    def __post_init__(self) -> None:
        last = min(run["settings"]["steps"] for run in self.runs)
        self.steps = list(range(0, last + 1, EVAL_EVERY))
        rows = [{row["step"]: row for row in run["rows"]} for run in self.runs]
        self.by_seed = [[own[step]["eval/reward"] for own in rows] for step in self.steps]
        self.accuracies = [fmean(seeds) for seeds in self.by_seed]
        self.timed = [run for run in self.runs if run["is_timed"]]
        clocks = [seconds_at_evaluations(run["rows"], last) for run in self.timed]
        self.seconds = [fmean(seeds) for seeds in zip(*clocks, strict=True)]

    def seconds_to(self, goal: float) -> float | None:
        return first_reached(goal, self.seconds, self.accuracies) if self.timed else None

    def metric(self, name: str) -> float | None:
        """Returns a metric's mean over all the steps that have it."""
        values = [row.get(name) for run in self.runs for row in run["rows"]]
        known = [value for value in values if value is not None]
        return fmean(known) if known else None


def load_curves(folder: Path) -> dict[str, Curve]:
    """Returns the curve of each arm that has a result in `folder`."""
    curves = {}
    for name, arm in ARMS.items():
        if paths := sorted(folder.glob(f"{name}-seed-*.json")):
            curves[name] = Curve(arm.label, [json.loads(path.read_text()) for path in paths])
    return curves
