"""One real step on a tiny model, and the same batch under plain Transformers."""

import asyncio
import itertools
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist

from paceline.distributed.worker_group import WorkerGroup
from paceline.models.saving import host_copy, save_index
from tests.support.groups import arriving, completion, group
from tests.support.models import DEVICE, configure, plain_logprobs, random_model
from trainer_svc.learners.registry import make_learner
from trainer_svc.learners.state_files import STEM, StateFiles
from trainer_svc.train_step import TrainStep
from trainer_svc.workers.learner_group import LearnerGroup, start_workers
from trainer_svc.workers.learner_worker import LearnerWorker

TEMPERATURE, LONGEST = 0.7, 10
REWARDS = [[0.35, 0.95, 0.35, 0.0], [1.0, 0.0, 0.0, 1.0]]
LENGTHS = [[3, 1, 10, 6], [9, 2, 7, 4]]


def sampled(noise):
    """Two uneven groups, whose sampler was off from the model by about `noise`."""
    rng, model, groups = np.random.default_rng(0), random_model("qwen3"), []
    for row, prompt in enumerate([[1, 2, 20, 31], [1, 40]]):
        completions = []
        for reward, length in zip(REWARDS[row], LENGTHS[row], strict=True):
            tokens = rng.integers(3, 64, length)
            exact = plain_logprobs(model, prompt, tokens, TEMPERATURE).detach().numpy()
            completions.append(completion(tokens, reward, exact + noise * rng.normal(size=length)))
        groups.append(group(prompt, completions, row))
    return groups


def saved(learner):
    """All of its state as whole tensors. Each rank of a bare learner must ask for them."""
    if isinstance(learner, LearnerGroup):
        with tempfile.TemporaryDirectory() as folder:
            written = learner.capture()(Path(folder))
            save_index(Path(folder), {k: v for files, _ in written for k, v in files.items()}, STEM)
            files = StateFiles(Path(folder))
            return host_copy((name, files.read(name)) for name in files.names)
    shares, state = [[b._replace(values=b.values.cpu().clone()) for b in learner.state()]], {}
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_gather_object(shares := shares * dist.get_world_size(), shares[0])
    for block in itertools.chain(*shares):
        state.setdefault(block.name, torch.full(block.shape, torch.nan))[block.where] = block.values
    return state


def restore(learner, state):
    if not isinstance(learner, LearnerGroup):
        learner.load_state(lambda block: block.values.copy_(state[block.name][block.where]))
        return
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_file(state, f"{folder}/state.safetensors")
        learner.restore(Path(folder))


def slot(learner, name):
    state = saved(learner)
    return {key.split("/", 1)[1]: t for key, t in state.items() if key.startswith(f"{name}/")}


def distance(found, expected):
    """The worst tensor's error, relative to its size. Some gradients are zero but for rounding."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * max(tensor.norm() for tensor in expected.values())
    return max((found[n] - t).norm() / max(t.norm(), floor) for n, t in expected.items())


def one_rank(learner):
    return LearnerGroup(LearnerWorker(learner), WorkerGroup())


def updates_for(folder, trainer=None, **sections):
    """With beta1 = 0, Adam's first moment is the last gradient."""
    usual = {"backend": "transformers", "lr": 1e-3, "betas": (0, 0.999), "max_grad_norm": 1e9}
    config, spec = configure(
        folder,
        grpo={"prompts_per_step": 2},
        sampling={"temperature": TEMPERATURE, "max_new_tokens": LONGEST},
        trainer=usual | {"micro_batch_tokens": 16} | (trainer or {}),
        **sections,
    )
    return TrainStep(config, one_rank(make_learner(config, spec, DEVICE)), asyncio.to_thread)


async def step(updates, groups, number=1):
    """The loss, and the last update's gradient."""
    metrics = await updates.optimizer_step(await updates.forward_backward(number, arriving(groups)))
    return metrics["loss"], slot(updates.learner, "exp_avg")


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def padded(model, groups):
    """[groups, samples, longest]: the model's logprobs, the sampler's, and the mask."""
    pad = torch.nn.utils.rnn.pad_sequence
    pairs = [(one.prompt.tokens, c) for one in groups for c in one.completions]
    parts = (
        [plain_logprobs(model, prompt, c.tokens, TEMPERATURE) for prompt, c in pairs],
        [torch.tensor(c.logprobs) for _, c in pairs],
        [torch.ones(len(c.tokens)) for _, c in pairs],
    )
    return [pad(part, batch_first=True).unflatten(0, (len(groups), -1)) for part in parts]


def start_ranks(folder, trainer, **sections):
    usual = {"lr": 1e-3, "betas": (0.5, 0.9), "max_grad_norm": 1e9}
    config, spec = configure(
        folder, trainer=usual | trainer, sampling={"temperature": TEMPERATURE}, **sections
    )
    return LearnerGroup.start(config, spec, DEVICE, start_workers(config, spec, DEVICE))
