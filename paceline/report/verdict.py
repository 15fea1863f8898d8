"""Finds which side is the bottleneck of a run, and whether more replicas would help."""

import bisect
import functools
from dataclasses import dataclass, replace
from typing import Literal

from paceline.config.schema import GrpoConfig
from paceline.simulation.inputs import SimulationInputs
from paceline.simulation.run import simulate

Side = Literal["trainer", "replicas", "neither"]

SLACK = 0.15
"""A side that idles for less than this share of the time counts as always busy."""
CLOSE_ENOUGH = 1.1
"""A fleet is enough if its step is within this factor of the largest fleet's."""
MAX_REPLICAS = 512
_MAX_STEPS, _MIN_STEPS, _GROUPS = 50, 6, 1000  # Of one simulation.
_SPEED_UP = 0.2  # The share by which the trainer is made faster, to see what a step gains.


@dataclass(frozen=True)
class Pace:
    """Describes where an average step's time goes, in seconds."""

    working: float  # The trainer learns, refits and saves.
    waiting: float  # The trainer waits for groups.
    sampling: float  # A replica holds a group, summed over the replicas.
    replicas: int
    steps: int  # This many were measured.
    inputs: SimulationInputs  # They let the simulator repeat the run with another fleet or lag.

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
    """Names a run's bottleneck, and says what to do about it."""

    bottleneck: Side
    replicas: int | None  # This many would balance the run, if any number would.
    advice: str

    @property
    def headline(self) -> str:
        return {
            "trainer": "The trainer is the bottleneck",
            "replicas": "The replicas are the bottleneck",
            "neither": "The trainer and the replicas are in balance",
        }[self.bottleneck]


def diagnose(pace: Pace, grpo: GrpoConfig) -> Verdict:
    """Finds the bottleneck by simulating other fleets and lags, each replica on its own device."""
    have, simulated = pace.replicas, _SimulatedRun(pace.inputs, grpo)
    enough = simulated.enough(have)
    miss = abs(simulated.step(have) / pace.step - 1)
    doubt = ""
    if miss > SLACK:
        doubt = f" The simulator is {miss:.0%} off this run, so take that as rough."

    if pace.trainer_busy > 1 - SLACK:
        if enough < have:
            advice = f"In simulation, {_count(enough)} would be enough.{doubt}"
            return Verdict("trainer", enough, advice)
        if pace.replicas_busy > 1 - SLACK:
            return Verdict("neither", have, f"Keep {_count(have)}.")
        verb = "is" if have == 1 else "are"
        return Verdict("trainer", have, f"{_count(have)} {verb} enough. More cannot help.")

    size, advice = max(enough, have), "In simulation, more replicas gain little."
    can_balance = pace.working > (1 - SLACK) * simulated.step(size)
    side: Side = "replicas"
    if enough > have:
        advice = (
            f"In simulation, {_count(enough)} on devices of their own cut a step "
            f"from {seconds(simulated.step(have))} to {seconds(simulated.step(enough))}."
        )
    else:  # A trainer that is nearly always busy is the bottleneck, even if replicas are as busy.
        side = "trainer" if can_balance else simulated.slower_side(have)
    if can_balance:
        return Verdict(side, size, advice + doubt)
    return Verdict(side, None, f"{advice} {_staleness_advice(simulated, size)}{doubt}")


class _SimulatedRun:
    """Simulates one run on fleets of any size."""

    def __init__(self, inputs: SimulationInputs, grpo: GrpoConfig) -> None:
        self.inputs, self.grpo = inputs, grpo
        steps = min(max(_GROUPS // grpo.prompts_per_step, _MIN_STEPS), _MAX_STEPS)
        self.step = functools.cache(lambda size: simulate(inputs, grpo, size, steps).step)

    def enough(self, have: int) -> int:
        in_flight = self.grpo.prompts_per_step * (1 + self.grpo.batches_ahead)
        largest = min(in_flight, max(MAX_REPLICAS, have))
        goal = self.step(largest) * CLOSE_ENOUGH
        return 1 + bisect.bisect(range(1, largest), False, key=lambda n: self.step(n) <= goal)

    def slower_side(self, size: int) -> Side:
        """Returns the side that a step waits for. Where they overlap, it may be the less busy."""
        faster = replace(self.inputs, trainer=self.inputs.trainer.scaled(1 - _SPEED_UP))
        gain = 1 - _SimulatedRun(faster, self.grpo).step(size) / self.step(size)
        # Speeding up both sides would gain all of it, so the rest is the replicas'.
        return "trainer" if gain > _SPEED_UP / 2 else "replicas"


def _staleness_advice(simulated: _SimulatedRun, size: int) -> str:
    """Suggests a larger lag, for a trainer that would wait even with enough replicas."""
    grpo = simulated.grpo
    if grpo.batches_ahead:
        key, value = "max_lag", 2 * grpo.max_lag + 2
        cause = "The slowest groups and the refit keep the trainer waiting"
    else:
        key, value = "lead" if grpo.max_lag else "max_lag", 1
        cause = f"At grpo.{key}=0 the two sides take turns"
    looser = _SimulatedRun(simulated.inputs, grpo.model_copy(update={"lead": None, key: value}))
    reset = " and the default lead" if grpo.lead is not None and key != "lead" else ""
    size = max(looser.enough(size), size)
    step = seconds(looser.step(size))
    return f"{cause}: with grpo.{key}={value}{reset}, {_count(size)} would take {step} a step."


def _count(replicas: int) -> str:
    return "1 replica" if replicas == 1 else f"{replicas} replicas"


def seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 10 else f"{value:.2g} s"
