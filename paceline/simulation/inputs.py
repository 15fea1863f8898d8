"""Defines a simulation's inputs: the work, and what each part of it costs in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

Spans = Sequence[tuple[float, float]]
"""The (start, end) times of the learner's work, in order, if replicas may share its device."""


@dataclass(frozen=True)
class Work:
    """Describes the work of one group."""

    lengths: tuple[int, ...]  # Of its completions.
    prompt_tokens: int = 0
    is_flat: bool = False
    delay: float = 0.0  # Seconds beyond the rates, at any load: a slow reward, or an agent's tool.

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + sum(self.lengths)


@dataclass(frozen=True)
class ReplicaRates:
    """Holds a replica's limits, and its costs in seconds."""

    max_running: int  # Completions that it decodes at once.
    capacity: int  # Groups that it holds at once.
    scorers: int = 1
    decode: float = 0.0  # A decode step, however few completions run.
    decode_each: float = 0.0  # What each running completion adds to a decode step.
    score: float = 0.0  # Scoring one group, on one of the scorers.
    crowding: float = 0.0  # What the learner adds to a decode step, on a shared device.


@dataclass(frozen=True)
class TrainerRates:
    """Holds the trainer's limits, and its costs in seconds."""

    micro_batch_tokens: int
    learn_each: float  # The forward and backward pass, for one token.
    update: float = 0.0  # From the batch's last gradient to the new version's snapshot.
    save: float = 0.0
    control: float = 0.0  # The event loop's work on one group.
    refit: float = 0.0  # From the snapshot until the fleet serves it.
    refit_each: float = 0.0  # What each replica adds to a refit.
    pause: float = 0.0  # How long decoding stands still for a weight swap.
    refills: int = 0  # How many flat groups one step may replace.

    def scaled(self, factor: float) -> Self:
        """Returns the same trainer, taking `factor` times as long for everything."""
        times = "learn_each", "update", "save", "control", "refit", "refit_each", "pause"
        return replace(self, **{name: getattr(self, name) * factor for name in times})


@dataclass(frozen=True)
class SimulationInputs:
    groups: tuple[Work, ...]  # The simulation cycles through them.
    replica: ReplicaRates
    trainer: TrainerRates
