"""One step of a learner, and the same loss in plain Transformers."""

import numpy as np
import torch

from tests.support.groups import micro_batches
from tests.support.models import DEVICE, configure, plain_logprobs
from tests.support.steps import TEMPERATURE, slot
from trainer_svc.learners.registry import make_learner


def build(folder, backend, dtype="float32", kl=0.0, lora=None, **trainer):
    """With beta1 = 0, Adam's first moment is the last gradient."""
    trainer = {"backend": backend, "lr": 1e-3, "betas": (0, 0.999), "max_grad_norm": 1e9} | trainer
    config, spec = configure(
        folder,
        model={"dtype": dtype},
        algorithm={"kl": kl, "clip_high": 0.28},
        sampling={"temperature": TEMPERATURE},
        trainer=trainer,
        lora=lora or {},
    )
    return make_learner(config, spec, DEVICE)


def train(learner, groups, budget=10_000):
    """Returns the loss, the gradient's norm and the gradient."""
    losses = [found.losses for found in learner.accumulate(micro_batches(groups, budget))]
    norm = learner.step(sum(map(len, losses)))
    return np.concatenate(losses).mean(), norm, slot(learner, "exp_avg")


def reference(model, groups, kl=0.0, initial=None):
    terms = []
    for one in groups:
        scored = [c for c in one.completions if c.reward is not None]
        rewards = torch.tensor([c.reward for c in scored])
        for c, a in zip(scored, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            logprobs = plain_logprobs(model, one.prompt.tokens, c.tokens, TEMPERATURE)
            r = (logprobs - torch.tensor(c.logprobs)).exp()
            term = -torch.minimum(r * a, r.clamp(0.8, 1.28) * a)
            if a < 0:
                term = term.clamp(max=-3 * float(a))
            if kl:
                d = (
                    plain_logprobs(initial, one.prompt.tokens, c.tokens, TEMPERATURE).detach()
                    - logprobs
                )
                term = term + kl * (d.exp() - d - 1)
            terms.append(term)
    loss = torch.cat(terms).mean()
    model.zero_grad()
    loss.backward()
    gradients = {
        n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()
    }
    return loss.item(), gradients
