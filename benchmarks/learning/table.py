"""Describes the curves as Markdown tables."""

from statistics import fmean

from benchmarks.learning.arms import PEER
from benchmarks.learning.curves import Curve


def describe(curves: dict[str, Curve]) -> str:
    """Returns what the runs began from, their accuracy by step, and their times."""
    parts = [_conditions(curves), _markdown([_accuracies(curve) for curve in curves.values()])]
    peer = curves.get(PEER)
    return "\n\n".join([*parts, _markdown([_times(curve, peer) for curve in curves.values()])])


def _conditions(curves: dict[str, Curve]) -> str:
    runs = [run for curve in curves.values() for run in curve.runs]
    starts = {run["pretraining"]["sha256"]: run["pretraining"] for run in runs}
    lines = [
        f"{start['parameters']:,} parameters, pre-trained for {start['steps']} steps in "
        f"{start['seconds']} s to {start['sampled']:.2f} sampled and {start['greedy']:.2f} greedy "
        f"(weights {checksum[:8]})."
        for checksum, start in starts.items()
    ]
    machines = {run["hardware"] for run in runs if run["is_timed"]}
    if machines:
        lines.append(f"Timed on: {', '.join(sorted(machines))}.")
    kinds = {
        "initial weights": starts,
        "hardware": machines,
        "learning rate": {run["settings"]["lr"] for run in runs},
        "number of steps": {run["settings"]["steps"] for run in runs},
    }
    mixed = [name for name, found in kinds.items() if len(found) > 1]
    return "\n".join(lines + [f"Warning: these runs differ in their {name}." for name in mixed])


def _accuracies(curve: Curve) -> dict[str, str]:
    steps = zip(curve.steps, curve.by_seed, strict=True)
    return {
        "Held-out accuracy": curve.label,
        "Seeds": str(len(curve.runs)),
        **{f"Step {step}": _mean_and_range(seeds) for step, seeds in steps},
        **{
            f"Final model, {kind}": _mean_and_range([run["final"][kind] for run in curve.runs])
            for kind in ("sampled", "greedy")
        },
    }


def _times(curve: Curve, peer: Curve | None) -> dict[str, str]:
    row = {"Time": curve.label, "Timed seeds": str(len(curve.timed))}
    if curve.timed:
        row["Seconds a step"] = f"{curve.seconds[-1] / curve.steps[-1]:.2f}"
        row["Whole command, s"] = f"{fmean(run['command_seconds'] for run in curve.timed):.0f}"
    if peer and curve.timed:
        goal = peer.accuracies[-1]
        # TRL is also timed to where it first gets there, so a flat end does not count against it.
        ours, theirs = curve.seconds_to(goal), peer.seconds_to(goal)
        row[f"Seconds to TRL's final {goal:.2f}"] = "not reached" if ours is None else f"{ours:.1f}"
        if ours and theirs:
            row["Against TRL"] = f"{theirs / ours:.1f}x"
    for title, name, form in (
        ("Mean lag", "lag/mean", ".2f"),
        ("Fresh token_mult_prob_error", "mismatch/token_mult_prob_error/fresh", ".3f"),
        ("Overall", "mismatch/token_mult_prob_error", ".3f"),
    ):
        if (value := curve.metric(name)) is not None:
            row[title] = format(value, form)
    return row


def _mean_and_range(values: list[float]) -> str:
    spread = f" ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else ""
    return f"{fmean(values):.2f}{spread}"


def _markdown(rows: list[dict[str, str]]) -> str:
    titles = list(dict.fromkeys(title for row in rows for title in row))
    cells = [titles, ["---"] * len(titles), *([row.get(t, "") for t in titles] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
