"""Reduces any number of steps to a few points, and positions those on a chart, in percent."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

MAX_POINTS = 240
MAX_STEPS_DRAWN, MAX_REPLICAS_DRAWN, MAX_BARS = 20, 16, 1200


@dataclass
class Series:
    """Holds a metric, merging neighbouring steps into their mean or peak to bound its size."""

    label: str
    peak: bool = False
    _buckets: list[list[float]] = field(default_factory=list)  # Count, sum of steps, of values.
    _size: int = 1

    def add(self, step: int, value: float) -> None:
        if self._buckets and self._buckets[-1][0] < self._size:
            self._buckets[-1] = self._merged(self._buckets[-1], [1, step, value])
            return
        if len(self._buckets) == MAX_POINTS:
            self._buckets = list(map(self._merged, self._buckets[::2], self._buckets[1::2]))
            self._size *= 2
        self._buckets.append([1, step, value])

    @property
    def points(self) -> list[tuple[float, float]]:
        return [(x / n, y if self.peak else y / n) for n, x, y in self._buckets]

    def _merged(self, a: list[float], b: list[float]) -> list[float]:
        return [a[0] + b[0], a[1] + b[1], max(a[2], b[2]) if self.peak else a[2] + b[2]]


class Axis:
    """Chooses the ticks. With `pad` it begins and ends at one. `whole` makes them integers."""

    def __init__(self, low: float, high: float, *, whole: bool = False, pad: bool = True) -> None:
        high = high if high > low + 1e-12 else low + max(1, abs(low))
        power: float = 10 ** math.floor(math.log10((high - low) / 5))
        gap = next(m * power for m in (1, 2, 5, 10, 20) if m * power * 5.001 >= high - low)
        gap = max(gap, 1) if whole else gap
        first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
        self._low: float = first * gap if pad else low
        self._high: float = last * gap if pad else high
        ticks = ((self.at(n * gap), f"{n * gap:,.10g}") for n in range(first, last + 1))
        self.ticks = [(position, text) for position, text in ticks if 0 <= position <= 100]

    def at(self, value: float) -> float:
        return round(100 * (value - self._low) / (self._high - self._low), 2)


def line_chart(series: list[Series], last_step: int, *, whole: bool = False) -> dict[str, Any]:
    values = [0, *(value for one in series for _, value in one.points)]
    x, y = Axis(0, last_step, whole=True, pad=False), Axis(min(values), max(values), whole=whole)
    lines = [
        (one.label, [(x.at(step), round(100 - y.at(value), 2)) for step, value in one.points])
        for one in series
    ]
    return {"x": x, "y": y, "lines": lines}


def timeline_chart(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Lays out the last rows of timeline.jsonl as bars, for the trainer and each replica."""
    sizes = itertools.accumulate(len(row["groups"]) for row in reversed(rows[-MAX_STEPS_DRAWN:]))
    shown = rows[-max(1, sum(size <= MAX_BARS for size in sizes)) :]
    if not (spans := [(row["step"], *span) for row in shown for span in row["trainer"]]):
        return None
    start, end = spans[0][2], spans[-1][3]
    x = Axis(start, end, pad=False)

    def bar(kind: str, began: float, ended: float, title: str) -> dict[str, Any]:
        left = x.at(max(began, start))
        width = round(x.at(ended) - left, 2)
        return {"kind": kind, "x": left, "width": width, "title": f"{title}, {ended - began:.2f} s"}

    trainer = [bar(name, began, ended, f"step {n}: {name}") for n, name, began, ended in spans]
    processes = [("trainer", [[one for one in trainer if one["width"] >= 0.03]])]
    groups = sorted((g for row in shown for g in row["groups"]), key=lambda g: g["began"])
    names = sorted({group["replica"] for group in groups}, key=lambda name: (len(name), name))
    drawn = [group for group in groups if group["replica"] in names[:MAX_REPLICAS_DRAWN]]
    drawn = drawn[:: math.ceil(len(drawn) / MAX_BARS) or 1]
    for name in names[:MAX_REPLICAS_DRAWN]:
        tracks: dict[int, list[dict[str, Any]]] = {}
        ends: dict[int, float] = {}  # When each track is free again.
        for group in (group for group in drawn if group["replica"] == name):
            track = next((n for n, end in ends.items() if end <= group["began"]), len(ends))
            ends[track] = group["ended"]
            title = f"prompt {group['prompt_id']}, up to {max(group['lengths'], default=0)} tokens"
            kind = "eval" if group["held_out"] else "sample"
            tracks.setdefault(track, []).append(bar(kind, group["began"], group["ended"], title))
        processes.append((name, list(tracks.values())))
    steps = shown[0]["step"], shown[-1]["step"]
    return {"x": x, "processes": processes, "steps": steps, "left_out": len(groups) - len(drawn)}
