"""Defines the settings of a run's steps, its folder and its loggers."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_serializer

from paceline.config.base import Count, Natural, NonNegative, Positive, Section, checked

_WANDB_PROJECT = re.compile(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}")  # "project", "entity/project"
_BAD_PROJECT = r"expected project or entity/project, with none of \ # ? % :"
WandbProject = Annotated[str, checked(_WANDB_PROJECT.fullmatch, _BAD_PROJECT)]


class GrpoConfig(Section):
    steps: Count = 100
    """Optimizer steps. Step `s` trains version `s-1` and yields version `s`."""
    epochs: Positive | None = None
    """In place of `steps`: as many steps as draw each environment's rows this many times."""
    prompts_per_step: Count = 8
    """Groups in one step's batch."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Completions sampled for each prompt."""
    max_lag: Natural = 1
    """The staleness bound: no token more versions off-policy is trained on. 0 is on-policy."""
    lead: Natural | None = None
    """Batches admitted ahead of the current step. Default: half of `max_lag`, rounded up."""

    @property
    def batches_ahead(self) -> int:
        return math.ceil(self.max_lag / 2) if self.lead is None else self.lead

    def _conflicts(self) -> dict[str, object]:
        message = f"lead ({self.lead}) cannot be above max_lag ({self.max_lag})"
        has_both = self.epochs and "steps" in self.model_fields_set
        return {
            message: self.batches_ahead > self.max_lag,
            "set steps or epochs, not both": has_both,
        }

    @model_serializer(mode="wrap")
    def _without_unused_steps(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {k: v for k, v in serialize(self).items() if k != "steps" or not self.epochs}


class RunConfig(Section):
    dir: Path = Path("runs/default")
    """The run folder. Default: `runs/` and the config file's name."""
    seed: Natural = 0
    """Seeds the order of the prompts and the sampling."""
    checkpoint_every: Natural = 50
    """Steps between checkpoints; the last step gets one too. With 0, only an early end does."""
    checkpoint_minutes: NonNegative = Field(
        default_factory=lambda given: 30.0 if given["checkpoint_every"] else 0.0
    )
    """Also checkpoint after a step when the last checkpoint is this old; with 0, never. Default:
    30, or 0 if `checkpoint_every` is 0."""
    keep_checkpoints: Count = 2
    """Older checkpoints are deleted."""
    resume: bool = False
    """Continue from the newest checkpoint, or start afresh if there is none."""
    deterministic: bool = False
    """Repeat bit for bit on a CPU, by sampling one group at a time. Needs one replica, lag 0."""


class InsightConfig(Section):
    tensorboard: bool = True
    """Write the metrics to `tensorboard/` in the run folder too."""
    wandb: WandbProject | None = None
    """Send the metrics and settings to this Weights & Biases `project` or `entity/project`."""
