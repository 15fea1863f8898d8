"""One step's groups, and the figures that describe them."""

from dataclasses import dataclass, field

import numpy as np

from paceline.types import Group
from trainer_svc.learners import Pass
from trainer_svc.packing import Pack


@dataclass
class Batch:
    step: int
    groups: list[Group] = field(default_factory=list)
    passes: list[tuple[Pack, Pass]] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        """Those that carry loss."""
        return sum(len(result.logprobs) for _, result in self.passes)

    def metrics(self) -> dict[str, float]:
        completions = [completion for group in self.groups for completion in group.completions]
        lags = self.step - 1 - np.concatenate([completion.versions for completion in completions])
        rewards = [completion.reward for completion in completions if completion.reward is not None]
        flat = [len({c.reward for c in group.completions} - {None}) < 2 for group in self.groups]
        metrics = {
            "reward/unscored": len(completions) - len(rewards),
            "reward/flat_groups": float(np.mean(flat)),
            "lag/max": int(lags.max()),
            "lag/mean": float(lags.mean()),
            "tokens/completion": len(lags),
            "tokens/prompt": sum(len(group.prompt.tokens) for group in self.groups),
            "completions/truncated": float(
                np.mean([c.finish_reason == "length" for c in completions])
            ),
        }
        if not rewards:
            return metrics
        losses = np.concatenate([result.losses for _, result in self.passes])
        scored = {"reward/mean": float(np.mean(rewards)), "loss": float(losses.mean())}
        return scored | metrics | self._mismatch()

    def _mismatch(self) -> dict[str, float]:
        """Trainer against sampler: overall, for each lag, and for completions begun at lag 0."""
        trained = [completion for pack, _ in self.passes for completion in pack.completions]
        ours = np.concatenate([result.logprobs for _, result in self.passes]).astype(float)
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
