"""Draws held-out accuracy against steps and against seconds."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.learning.arms import ARMS, PEER
from benchmarks.learning.curves import Curve

# Text stays text and ids are fixed, so the file is small, and changes only with its figures.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "learning", "font.size": 9}


@matplotlib.rc_context(STYLE)
def draw(curves: dict[str, Curve], path: Path) -> None:
    """Writes an SVG with a line for each arm's mean, and a band for the range of its seeds."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, curve in curves.items():
        color = "black" if name == PEER else f"C{list(ARMS).index(name) - 1}"
        lows, highs = list(map(min, curve.by_seed)), list(map(max, curve.by_seed))
        for axes, places in (by_step, curve.steps), (by_time, curve.seconds):
            if places:
                axes.plot(places, curve.accuracies, color=color, marker=".", label=curve.label)
                axes.fill_between(places, lows, highs, color=color, alpha=0.12, linewidth=0)
    by_step.set(xlabel="Steps", ylabel="Held-out accuracy", ylim=(0, 1))
    by_time.set(xlabel="Seconds of training")
    for axes in by_step, by_time:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*by_step.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path, metadata={"Date": None})
