"""Measures a run's average step and its rates, from the end of its records."""

import itertools
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from paceline.config.schema import GrpoConfig
from paceline.config.yaml_io import load_yaml
from paceline.errors import PacelineError
from paceline.report.verdict import Pace
from paceline.run_folder import RunFolder, read_jsonl_backwards
from paceline.simulation.decoding import DecodeInterval, with_decode_rates
from paceline.simulation.fit import Visit, busy_seconds, with_delays, with_score
from paceline.simulation.inputs import ReplicaRates, SimulationInputs, TrainerRates, Work

Row = dict[str, Any]

MAX_STEPS, MAX_GROUPS = 50, 50_000
ENOUGH_STEPS = 3


@dataclass(frozen=True)
class Recent:
    rows: list[Row]  # The timeline's last rows, oldest first, from one start of the trainer.
    metrics: dict[int, Row]  # By step.
    settings: Row


def recent_rows(folder: RunFolder) -> Recent:
    rows, groups = list[Row](), 0
    for row in read_jsonl_backwards(folder.timeline):
        if rows and row["origin"] != rows[0]["origin"]:
            break
        rows.append(row)
        groups += len(row["groups"])
        if len(rows) == MAX_STEPS or (groups > MAX_GROUPS and len(rows) > ENOUGH_STEPS):
            break
    last_metrics = itertools.islice(read_jsonl_backwards(folder.metrics), len(rows))
    metrics = {row["step"]: row for row in last_metrics}
    try:
        return Recent(rows[::-1], metrics, load_yaml(folder.config))
    except PacelineError as error:
        raise PacelineError(f"the run's settings are damaged: {error}") from None


def measure(recent: Recent, grpo: GrpoConfig) -> Pace | None:
    """Returns the average steady step, or None if no step ran with the pipeline full."""
    steady = _steady_steps(recent.rows, grpo.batches_ahead)
    steps = {row["step"] for row in steady}
    visits = [
        _visit(group, counts=row["step"] in steps and not group["held_out"])
        for row in recent.rows
        for group in row["groups"]
        if group["lengths"]
    ]
    visits.sort(key=lambda visit: visit.began)
    if not (counted := [visit for visit in visits if visit.counts]):
        return None
    is_alone = steady[0]["replicas"] == 1  # Then it may share the learner's device.
    learning = [span for row in recent.rows for span in _spans(row, "learn") if is_alone]
    intervals = [_interval(group) for row in steady for group in row["groups"]]
    replica = with_decode_rates(_replica_limits(steady, recent.settings, grpo), intervals, learning)
    replica = with_score(visits, replica, learning)
    groups = with_delays(visits, replica, learning)
    tokens = statistics.fmean(work.tokens for work in groups) * grpo.prompts_per_step
    return Pace(
        working=_spent(steady, "learn", "refit", "save"),
        waiting=_spent(steady, "wait"),
        sampling=busy_seconds(counted) / len(steady),
        replicas=steady[0]["replicas"],
        steps=len(steady),
        inputs=SimulationInputs(groups, replica, _trainer_rates(steady, recent, tokens, grpo)),
    )


def _steady_steps(rows: list[Row], lead: int) -> list[Row]:
    # The first batches go to replicas that are still starting, and sampling is ahead of the last.
    steps = [row for row in rows if _spent([row], "learn")]
    steady = [row for row in steps[1 + lead : -lead or None] if row["replicas"]]
    sizes = Counter(row["replicas"] for row in reversed(steady))
    replicas = max(sizes, key=lambda size: min(sizes[size], ENOUGH_STEPS), default=0)
    return [row for row in steady if row["replicas"] == replicas]


def _visit(group: Row, counts: bool) -> Visit:
    work = Work(tuple(group["lengths"]), group["prompt_tokens"], group["flat"])
    return Visit(group["replica"], group["began"], group["ended"], work, counts)


def _interval(group: Row) -> DecodeInterval:
    return DecodeInterval(group["ended"], *group.get("decoding", (0, 0, 0)))


def _replica_limits(steady: list[Row], settings: Row, grpo: GrpoConfig) -> ReplicaRates:
    capacity = statistics.mode(group["capacity"] for row in steady for group in row["groups"])
    scorers = settings["agent" if settings["agent"]["name"] else "scoring"]["workers"]
    # The trainer gives a replica twice as many groups as run at once.
    return ReplicaRates(capacity * grpo.group_size // 2, capacity, scorers)


def _trainer_rates(
    steady: list[Row], recent: Recent, tokens: float, grpo: GrpoConfig
) -> TrainerRates:
    """Returns the trainer's rates, given the tokens in an average step."""

    def mean(key: str) -> float:
        return statistics.fmean(recent.metrics.get(row["step"], {}).get(key, 0) for row in steady)

    updating = statistics.fmean(
        sum(max(end - max(start, row["gathered"]), 0) for start, end in _spans(row, "learn"))
        for row in steady
    )
    snapshot, algorithm = _spent(steady, "refit"), recent.settings["algorithm"]
    refills = algorithm["max_refills"] if algorithm["dynamic_sampling"] else 0
    return TrainerRates(
        micro_batch_tokens=recent.settings["trainer"]["micro_batch_tokens"],
        learn_each=(_spent(steady, "learn") - updating) / tokens,
        update=updating + snapshot,
        save=_spent(steady, "save"),
        refit=max(mean("time/refit") - snapshot, 0),
        pause=mean("time/refit_pause"),
        refills=refills * grpo.prompts_per_step,
    )


def _spans(row: Row, *phases: str) -> list[tuple[float, float]]:
    return [(start, end) for name, start, end in row["trainer"] if name in phases]


def _spent(rows: list[Row], *phases: str) -> float:
    """Returns the seconds that the trainer spends in these phases in an average step."""
    return sum(end - start for row in rows for start, end in _spans(row, *phases)) / len(rows)
