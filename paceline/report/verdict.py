"""Which side holds a run back, and whether more replicas would help. No I/O."""

import math
from dataclasses import dataclass
from typing import Literal

from paceline.config.schema import Grpo

SLACK = 0.15
"""A side that idles for less than this share of the time counts as always busy."""


@dataclass(frozen=True)
class Pace:
    """An average step, in seconds."""

    working: float
    """The trainer learns, refits and saves."""
    waiting: float
    """The trainer waits for groups."""
    sampling: float
    """A replica holds a group, summed over the replicas."""
    typical: float
    """What a group would take with a replica to itself."""
    slowest: float
    """The same for the step's slowest group."""
    replicas: int
    steps: int
    """How many were measured."""

    @property
    def step(self) -> float:
        return self.working + self.waiting

    @property
    def trainer_busy(self) -> float:
        return self.working / self.step

    @property
    def replicas_busy(self) -> float:
        return min(self.sampling / self.replicas / self.step, 1)


@dataclass(frozen=True)
class Verdict:
    bottleneck: Literal["trainer", "replicas", "neither"]
    replicas: int | None
    """How many would balance the run, if any number would."""
    advice: str

    @property
    def headline(self) -> str:
        return {
            "trainer": "The trainer is the bottleneck",
            "replicas": "The replicas are the bottleneck",
            "neither": "The trainer and the replicas are in balance",
        }[self.bottleneck]


def judge(pace: Pace, grpo: Grpo) -> Verdict:
    """Assumes that sampling divides evenly over replicas, down to one group each."""
    lead, have = grpo.batches_ahead, pace.replicas
    if pace.trainer_busy > 1 - SLACK:
        enough = max(1, min(have, math.ceil(pace.sampling / pace.step)))
        if pace.replicas_busy > 1 - SLACK:
            return Verdict("neither", have, f"Keep {_count(have)}.")
        verb = "would be" if enough < have else "is" if have == 1 else "are"
        return Verdict("trainer", enough, f"{_count(enough)} {verb} enough. More cannot help.")

    # No fleet makes a group quicker than this, and the lag limits how many steps it may span.
    floor = max(pace.typical / (1 + lead), pace.slowest / (1 + grpo.max_lag if lead else 1))
    target = max(floor, pace.working if lead else 0, 1e-3)
    useful = min(math.ceil(pace.sampling / target - SLACK), grpo.prompts_per_step * (1 + lead))
    if not lead:
        key = "lead" if grpo.max_lag else "max_lag"
        gain = "More replicas cannot help, as the slowest group sets the wait."
        if useful > have and floor < pace.waiting * (1 - SLACK):
            gain = f"{_count(useful)} could at best cut the wait {_from_to(pace.waiting, floor)}."
        return Verdict(
            "replicas" if pace.waiting > pace.working else "trainer",
            None,
            f"At grpo.{key}=0 the two sides take turns, so no fleet balances them: "
            f"try grpo.{key}=1. {gain}",
        )
    if floor > pace.working:
        gain = "More replicas cannot help, as"
        if useful > have:
            gain = f"{_count(useful)} could at best cut a step {_from_to(pace.step, floor)}. Then"
        cure = "a higher grpo.max_lag or a lower sampling.max_new_tokens"
        return Verdict("replicas", None, f"{gain} the slowest group sets the pace: try {cure}.")
    if useful <= have:
        return Verdict(
            "replicas" if pace.replicas_busy > pace.trainer_busy else "trainer",
            None,
            "Each side waits for the other, so more replicas would gain little: "
            "try a higher grpo.max_lag, and see whether time/refit is long.",
        )
    return Verdict(
        "replicas",
        useful,
        f"At least {_count(useful)}, on devices of their own, would balance it, "
        f"and could cut a step {_from_to(pace.step, pace.working)}.",
    )


def _count(replicas: int) -> str:
    return f"{replicas} replica{'s' * (replicas != 1)}"


def _from_to(before: float, after: float) -> str:
    return f"from {seconds(before)} to {seconds(after)}"


def seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 10 else f"{value:.2g} s"
