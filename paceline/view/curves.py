"""Follows a run's metrics, and lays several runs' values of one metric out on a chart."""

import contextlib
import json
import math
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

from paceline.report.charts import Axis, Series
from paceline.view.records import Records

MAX_CHARTS = 120

_FIRST_CHARTS = "reward/mean", "eval/reward", "entropy", "kl", "teacher/kl", "clip_fraction"
_LARGEST = 1e100  # Beyond this, the span of an axis might overflow.


class Curves:
    """Holds a bounded series for each metric, and reads only the rows that are new."""

    def __init__(self, path: Path, label: str) -> None:
        self._records, self._label, self._lock = Records(path), label, threading.Lock()
        self._read, self._series = 0, dict[str, Series]()

    def latest(self) -> dict[str, Series]:
        with self._lock:
            if self._records.refresh():
                self._read, self._series = 0, {}
            for start, line in self._records.lines(self._read, self._records.size):
                with contextlib.suppress(ValueError, TypeError, AttributeError, OverflowError):
                    self._add(json.loads(line))
                self._read = start + len(line)
            return dict(self._series)

    def _add(self, row: dict[str, Any]) -> None:
        step = int(row.pop("step", 0))
        for name, value in row.items():
            if isinstance(value, int | float) and abs(value) < _LARGEST:
                if name not in self._series:
                    self._series[name] = Series(self._label, peak=name == "lag/max")
                self._series[name].add(step, value)


def compare(runs: list[dict[str, Series]], words: list[str]) -> dict[str, Any]:
    """Charts the metrics whose names hold one of `words`, the most telling first."""
    found = defaultdict[str, list[Series]](list)
    for run in runs:
        for name, series in run.items():
            if any(word in name.lower() for word in words):
                found[name].append(series)

    def rank(name: str) -> tuple[int, bool, bool, bool, str]:
        is_constant = all(len({value for _, value in one.points}) == 1 for one in found[name])
        place = [*_FIRST_CHARTS, name].index(name)
        return place, is_constant, "reward" not in name, "/lag_" in name, name

    charts = [(name, chart(found[name])) for name in sorted(found, key=rank)[:MAX_CHARTS]]
    return {"charts": charts, "left_out": len(found) - len(charts)}


def chart(series: list[Series]) -> dict[str, Any] | None:
    """Returns the ticks, and each point as its place in percent, its step and its value."""
    lines = {one.label: points for one in series if (points := one.points)}
    if not lines:
        return None
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    low, high = min(values), max(values)
    if math.isclose(low, high, rel_tol=1e-6):  # Rounding errors are no curve.
        low, high = min(low, 0), max(high, 0)
    x, y = Axis(0, max(steps), whole=True, pad=False), Axis(low, high)
    return {
        "x": x.ticks,
        "y": y.ticks,
        "lines": [
            (label, [(x.at(step), 100 - y.at(value), round(step), value) for step, value in points])
            for label, points in lines.items()
        ],
    }
