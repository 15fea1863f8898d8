"""Warns when the metrics say that a run is going wrong."""

import logging
import statistics
from collections import deque
from typing import Any

from paceline.config import Config

log = logging.getLogger(__name__)

WINDOW = 10  # Drift and flat groups are judged over this many steps.
MAX_FRESH_ERROR = 1.1  # Rounding in bf16 gives 1.02 to 1.04.
MAX_DRIFT = 0.1
MAX_FLAT = 0.9
QUIET_STEPS = 100

_FRESH = "mismatch/token_mult_prob_error/fresh"


class Alerts:
    """Watches for mismatch, drift and flat groups, and repeats a warning ever more rarely."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._rows: deque[dict[str, Any]] = deque(maxlen=WINDOW)
        self._fresh: deque[float] = deque(maxlen=3)  # An asynchronous run has few of these.
        self._quiet_until: dict[str, int] = {}

    def watch(self, row: dict[str, Any]) -> None:
        if not (step := row["step"]):
            return
        self._rows.append(row)
        if _FRESH in row:
            self._fresh.append(_number(row[_FRESH]))
        found = {"mismatch": self._disagreement() or self._drift(), "flat": self._flatness()}
        for kind, warning in found.items():
            if warning and step >= self._quiet_until.get(kind, 0):
                self._quiet_until[kind] = step + max(step, QUIET_STEPS)
                log.warning("Step %d: %s", step, warning)

    def _disagreement(self) -> str | None:
        if min(self._fresh, default=1) <= MAX_FRESH_ERROR:
            return None
        return (
            f"the trainer and the replicas disagree on equal weights ({_FRESH} is "
            f"{self._fresh[-1]:.3g}; expect under {MAX_FRESH_ERROR}). The likely cause is the "
            "engine's numerics. Try model.dtype=float32 or rollout.engine=transformers to find "
            "out, or algorithm.correction=truncated to limit the harm"
        )

    def _drift(self) -> str | None:
        key = "mismatch/gen_kl_error"
        errors = [_number(row[key]) for row in self._rows if key in row and row["lag/max"]]
        if len(errors) < WINDOW or (error := statistics.median(errors)) <= MAX_DRIFT:
            return None
        return (
            f"the weights move too far between sampling and training ({key} has been about "
            f"{error:.3g} for {WINDOW} steps; expect under {MAX_DRIFT}). Try a lower trainer.lr "
            "or grpo.max_lag"
        )

    def _flatness(self) -> str | None:
        if any("teacher/kl" in row for row in self._rows):  # A teacher teaches in flat groups too.
            return None
        if len(self._rows) < WINDOW or (flat := self._mean("reward/flat_groups")) < MAX_FLAT:
            return None
        return (
            f"{flat:.0%} of the groups in the last {WINDOW} steps had equal rewards, which teach "
            f"nothing. {self._why_flat()}"
        )

    def _why_flat(self) -> str:
        grpo, reward = self._config.grpo, self._mean("reward/mean")
        if self._mean("reward/unscored") > grpo.prompts_per_step * grpo.group_size / 2:
            return "Most completions got no reward: check that it returns numbers, in its time"
        if reward >= 0.9 * self._config.eval.pass_reward > 0:
            return f"The mean reward is {reward:.3g}, so the prompts look too easy: try harder ones"
        if self._mean("completions/truncated") > 0.5:
            return "Most completions ran out of tokens: try a higher sampling.max_new_tokens"
        return (
            f"The mean reward is {reward:.3g}, so the prompts may be too hard, or the reward may "
            "miss the answers: read rollouts.jsonl, then try easier prompts, a larger "
            "grpo.group_size or a higher sampling.temperature"
        )

    def _mean(self, key: str) -> float:
        return statistics.fmean([row[key] for row in self._rows if row.get(key) is not None] or [0])


def _number(error: float | None) -> float:
    """Returns infinity for the null that a row holds when an error overflowed."""
    return float("inf") if error is None else error
