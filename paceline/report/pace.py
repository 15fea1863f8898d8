"""Measures a run's average step from the end of timeline.jsonl."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from paceline.config.schema import Grpo
from paceline.report.verdict import Pace
from paceline.run_folder import RunFolder, each_row_backwards

Row = dict[str, Any]

MAX_STEPS, MAX_GROUPS = 50, 50_000
ENOUGH_STEPS = 3


def recent_rows(folder: RunFolder) -> list[Row]:
    """The newest rows, oldest first. All are from one start of the trainer."""
    rows, groups = list[Row](), 0
    for row in each_row_backwards(folder.timeline):
        if rows and row["origin"] != rows[0]["origin"]:
            break
        rows.append(row)
        groups += len(row["groups"])
        if len(rows) == MAX_STEPS or (groups > MAX_GROUPS and len(rows) > ENOUGH_STEPS):
            break
    return rows[::-1]


def measure(rows: list[Row], grpo: Grpo) -> Pace | None:
    """None if no step ran with the pipeline full."""
    # The first batches go to replicas that are still starting, and sampling is ahead of the last.
    lead, steps = grpo.batches_ahead, [row for row in rows if _spent([row], "learn")]
    steady = [row for row in steps[1 + lead : -lead or None] if row["replicas"]]
    sizes = Counter(row["replicas"] for row in reversed(steady))
    replicas = max(sizes, key=lambda size: min(sizes[size], ENOUGH_STEPS), default=0)
    steady = [row for row in steady if row["replicas"] == replicas]

    shares = _shares(group for row in rows for group in row["groups"])
    batches = [[g for g in row["groups"] if not g["held_out"] and shares[id(g)]] for row in steady]
    if not (groups := [group for batch in batches for group in batch]):
        return None
    alone = dict(zip(map(id, groups), _alone(groups, [shares[id(g)] for g in groups]), strict=True))
    a_step = max(grpo.prompts_per_step, len(groups) / len(steady))  # More, if some are filtered.
    return Pace(
        working=_spent(steady, "learn", "refit", "save") / len(steady),
        waiting=_spent(steady, "wait") / len(steady),
        sampling=statistics.fmean(shares[id(group)] for group in groups) * a_step,
        typical=statistics.fmean(alone.values()),
        slowest=statistics.fmean(max(alone[id(g)] for g in batch) for batch in batches if batch),
        replicas=replicas,
        steps=len(steady),
    )


def _spent(rows: list[Row], *phases: str) -> float:
    return sum(end - start for row in rows for name, start, end in row["trainer"] if name in phases)


def _shares(groups: Iterable[Row]) -> dict[int, float]:
    """Splits each moment of a replica evenly among the groups that it held. By the group's id."""
    held, shares = defaultdict(list), dict[int, float]()
    for group in groups:
        held[group["replica"]].append(group)
    for own in held.values():
        began, ended = (np.array([group[key] for group in own]) for key in ("began", "ended"))
        times = np.unique([began, ended])
        load = np.sort(began).searchsorted(times, "right")
        load -= np.sort(ended).searchsorted(times, "right")
        given = np.append(0, np.cumsum(np.diff(times) / np.maximum(load[:-1], 1)))
        each = given[times.searchsorted(ended)] - given[times.searchsorted(began)]
        shares.update(zip(map(id, own), each.tolist(), strict=True))
    return shares


def _alone(groups: list[Row], shares: list[float]) -> list[float]:
    """What each would have taken alone, by how a token's time was seen to grow with the load."""
    took = np.array([group["ended"] - group["began"] for group in groups])
    load = took / shares
    if load.std() < 0.15 * load.mean():  # No telling: take it to grow in proportion.
        return shares
    a_token = took / [max(group["longest"], 1) for group in groups]
    line = np.polyfit(load, a_token, 1)
    if line[0] * load.mean() < -0.25 * a_token.mean():
        # Slowest at a low load: either the last of a queue, or a straggler that others passed.
        return np.where(_were_passed(groups), took, shares).tolist()
    each, fixed = line.clip(0)
    return (took * (fixed + each) / (fixed + each * load)).tolist()


def _were_passed(groups: list[Row]) -> list[bool]:
    """Whether its replica finished one first that it had begun much later."""
    latest, passed = defaultdict[str, float](float), {}
    for group in sorted(groups, key=lambda group: group["ended"]):
        replica, began = group["replica"], group["began"]
        passed[id(group)] = latest[replica] - began > (group["ended"] - began) / 4
        latest[replica] = max(latest[replica], began)
    return [passed[id(group)] for group in groups]
