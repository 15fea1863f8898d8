"""Defines the algorithm as a few independent settings, with presets over them."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from paceline.config.base import Count, Name, Natural, NonNegative, Positive, Section

Level = Literal["token", "sequence"]

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "grpo": {"average": "sequence", "ratio_cap": None},
    "dr_grpo": {"advantage": "centred", "average": "constant", "ratio_cap": None},
    "dapo": {"clip_high": 0.28, "ratio_cap": None, "dynamic_sampling": True, "overlong_zone": 0.2},
    # Its clip range is narrower than the noise between engines, so the ratio must not hold that.
    "gspo": {
        "ratio": "sequence",
        "average": "sequence",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
        "ratio_cap": None,
        "correction": "truncated",
    },
    "cispo": {"objective": "reinforce", "clip_low": 1.0, "clip_high": 4.0, "ratio_cap": None},
    "rloo": {
        "advantage": "leave_one_out",
        "objective": "reinforce",
        "average": "sum",
        "clip_low": 1.0,
        "clip_high": 1.0,
        "ratio_cap": None,
    },
}

_OF_THE_POLICY_LOSS = ("objective", "ratio", "clip_low", "clip_high", "ratio_cap")


class AlgorithmConfig(Section):
    preset: Literal["default", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"] = "default"
    """Gives other defaults to the settings below. See [algorithms](algorithms.md)."""
    advantage: Literal["normalised", "centred", "leave_one_out"] = "normalised"
    """The reward minus its group's mean, over the group's deviation; the same without the
    deviation; or the reward minus the mean of the others."""
    objective: Literal["clip", "reinforce"] = "clip"
    """PPO's clipped loss, or the logprob weighted by the clipped ratio, which drops no token."""
    ratio: Level = "token"
    """`sequence` gives each token the geometric mean of its completion's ratios."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped below at 1 minus this."""
    clip_high: NonNegative = 0.2
    """The ratio is clipped above at 1 plus this."""
    ratio_cap: Annotated[float, Field(gt=1)] | None = 3.0
    """Caps the ratio where the advantage is negative."""
    average: Literal["token", "sequence", "sum", "constant"] = "token"
    """The loss is the mean over tokens; the mean over completions of their means; of their sums;
    or of their sums over `sampling.max_new_tokens`."""
    correction: Literal["ratio", "decoupled", "truncated", "masked", "none"] = "ratio"
    """The off-policy correction. `ratio` takes the ratio against the sampler. The others take it
    against the trainer's logprobs at the start of the step, with importance weights of those over
    the sampler's: as they are, cut to the bounds below, zero outside those bounds, or none."""
    correction_level: Level = "token"
    """`sequence` gives each token the product of its completion's weights."""
    correction_min: NonNegative = 0.0
    """The lower bound of a `truncated` or `masked` weight."""
    correction_max: Positive = 2.0
    """The upper bound of such a weight."""
    kl: NonNegative = 0.0
    """Weight of the KL penalty to the initial model, of which a copy is kept unless with LoRA."""
    entropy: float = 0.0
    """Weight of the entropy bonus."""
    loss: Name | None = None
    """`file.py:function` or `module:function`, in place of `objective` and its ratio settings."""
    minibatches: Count = 1
    """A batch is cut into this many, with an update for each."""
    passes: Count = 1
    """How often a step goes through its minibatches."""
    dynamic_sampling: bool = False
    """Replace each group whose rewards are all equal with a new prompt."""
    max_refills: Natural = 8
    """Batches' worth of groups that one step may replace. After that it takes them as they are."""
    overlong_zone: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Over this last fraction of `sampling.max_new_tokens`, a penalty grows from 0."""
    overlong_penalty: Positive = 1.0
    """That penalty, at full length."""
    mask_truncated: bool = False
    """Completions that ran out of tokens count in the baseline, but carry no loss."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return PRESETS.get(str(given.get("preset")), {}) | given

    def _conflicts(self) -> dict[str, object]:
        def changed(*names: str) -> bool:
            fields, preset = type(self).model_fields, PRESETS[self.preset]
            return any(getattr(self, n) != preset.get(n, fields[n].default) for n in names)

        return {
            "correction_min and correction_max need the correction truncated or masked":
                changed("correction_min", "correction_max")
                and self.correction not in ("truncated", "masked"),
            "correction_min must be below correction_max":
                self.correction_min >= self.correction_max,
            "correction_level needs the correction decoupled, truncated or masked":
                changed("correction_level") and self.correction in ("ratio", "none"),
            "max_refills needs dynamic_sampling":
                changed("max_refills") and not self.dynamic_sampling,
            "overlong_penalty needs overlong_zone":
                changed("overlong_penalty") and not self.overlong_zone,
            f"loss takes the place of {', '.join(_OF_THE_POLICY_LOSS)}":
                self.loss and changed(*_OF_THE_POLICY_LOSS),
        }  # fmt: skip
