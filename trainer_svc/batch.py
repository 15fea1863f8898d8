"""Describes a step's batch by its metrics."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from paceline.types import Completion, Group
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.base import ForwardOutput
from trainer_svc.splits import splits


@dataclass
class Batch:
    """Holds one step's groups, and the micro-batches of each of its optimizer updates."""

    step: int
    groups: list[Group] = field(default_factory=list)
    advantages: list[list[float | None]] = field(default_factory=list)
    """Each group lists its completions' mean advantages, with None for one that is not trained."""
    minibatches: list[list[MicroBatch]] = field(default_factory=list)
    summed_loss: float = 0.0
    """The loss of the first minibatch, whose gradient is accumulated as its groups arrive."""
    outputs: list[ForwardOutput] = field(default_factory=list)

    def metrics(self, filtered: Iterable[Group] = ()) -> dict[str, float]:
        """Returns the batch's metrics. `filtered` are the groups that dynamic sampling replaced."""
        completions = [completion for group in self.groups for completion in group.completions]
        lags = self.step - 1 - np.concatenate([completion.versions for completion in completions])
        rewards = [reward for group in self.groups for reward in group.rewards]
        others = [reward for group in filtered for reward in group.rewards]
        return {
            **_outcome("", self.groups),
            **({"reward/unfiltered_mean": statistics.fmean(rewards + others)} if others else {}),
            "reward/unscored": len(completions) - len(rewards),
            "reward/vetoed": sum(completion.is_vetoed for completion in completions),
            "reward/errors": sum(bool(group.reward_error) for group in self.groups),
            # Tokens are draws from the policy, so this is its entropy, without a pass over logits.
            "entropy": -float(np.concatenate([c.logprobs for c in completions]).mean()),
            "lag/max": int(lags.max()),
            "lag/mean": float(lags.mean()),
            "tokens/completion": len(lags),
            "tokens/prompt": sum(len(group.prompt.tokens) for group in self.groups),
            **self._mismatch(),
            **self._by_split(),
        }

    def _by_split(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for prefix, groups in splits(self.groups).items():
            lengths = [len(c.tokens) for group in groups for c in group.completions]
            metrics |= _outcome(prefix, groups) | {
                f"{prefix}length": statistics.fmean(lengths),
                f"{prefix}prompts": len(groups),
                f"{prefix}epoch": max(group.prompt.epoch for group in groups),
            }
        return metrics

    def _mismatch(self) -> dict[str, float]:
        """Compares the trainer's logprobs with the sampler's: overall, if fresh, and by lag."""
        known = [m for mini in self.minibatches for m in mini if m.start_logprobs is not None]
        if not known:
            return {}
        trained = [completion for micro_batch in known for completion in micro_batch.completions]
        ours = np.concatenate([np.asarray(m.start_logprobs, float) for m in known])
        gap = ours - np.concatenate([completion.logprobs for completion in trained])
        lags = self.step - 1 - np.concatenate([completion.versions for completion in trained])
        fresh = [np.full(len(c.tokens), c.versions[0] == self.step - 1) for c in trained]
        parts = {"": gap, "/fresh": gap[np.concatenate(fresh)]}
        parts |= {f"/lag_{lag}": gap[lags == lag] for lag in np.unique(lags)}
        metrics = {}
        for suffix, d in parts.items():
            if len(d):
                metrics[f"mismatch/token_mult_prob_error{suffix}"] = float(np.exp(abs(d)).mean())
                metrics[f"mismatch/gen_kl_error{suffix}"] = float((np.expm1(d) - d).mean())
        return metrics


def _outcome(prefix: str, groups: list[Group]) -> dict[str, float]:
    """Returns the metrics that the whole batch and each of its splits have."""
    completions = [completion for group in groups for completion in group.completions]
    rewards = [reward for group in groups for reward in group.rewards]
    is_truncated = [completion.finish_reason == "length" for completion in completions]
    return {
        **({f"{prefix}reward/mean": statistics.fmean(rewards)} if rewards else {}),
        **mean_scores(f"{prefix}rewards/", completions),
        **teacher_kl(prefix, completions),
        f"{prefix}reward/flat_groups": statistics.fmean(group.is_flat for group in groups),
        f"{prefix}completions/truncated": statistics.fmean(is_truncated),
    }


def mean_scores(prefix: str, completions: list[Completion]) -> dict[str, float]:
    """Returns each reward function's mean, over the completions that it scored."""
    scores = defaultdict(list)
    for completion in completions:
        for name, score in completion.scores.items():
            scores[name].append(score)
    return {prefix + name: statistics.fmean(values) for name, values in scores.items()}


def teacher_kl(prefix: str, completions: list[Completion]) -> dict[str, float]:
    """Returns the sampler's KL to the teacher, over the tokens that a teacher has scored."""
    gaps = [c.logprobs - c.teacher_logprobs for c in completions if len(c.teacher_logprobs)]
    return {f"{prefix}teacher/kl": float(np.concatenate(gaps).mean())} if gaps else {}
