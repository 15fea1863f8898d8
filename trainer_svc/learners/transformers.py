"""The learner for any Transformers causal LM."""

import copy
import functools
import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import Config
from paceline.models import hf
from paceline.models.attention import Layout
from paceline.models.files import Read
from paceline.models.spec import ModelSpec
from refit.plan import Weights
from trainer_svc.learners import Pass, objective
from trainer_svc.learners.adamw import AdamW
from trainer_svc.packing import Pack


class TransformersLearner:
    def __init__(self, config: Config, spec: ModelSpec, device: torch.device) -> None:
        self._config, self._device = config, device
        self._logprobs = self._packed if hf.is_packable(spec) else self._one_by_one
        self._model = hf.load_model(spec, device)
        self._reference = copy.deepcopy(self._model) if config.grpo.kl else None
        self._parameters = dict(self._model.named_parameters())
        self._masters = {name: _master(p) for name, p in self._parameters.items()}
        self._gradients = [master.grad for master in self._masters.values()]
        self._optimizer = AdamW(self._masters, config.trainer)

    def accumulate(self, pack: Pack) -> Pass:
        settings = self._config.grpo
        return objective.backward(settings, pack, self._logprobs, self._model, self._reference)

    @torch.no_grad()
    def step(self, tokens: int) -> float:
        if dist.is_initialized() and dist.get_world_size() > 1:
            for gradient in self._gradients:
                dist.all_reduce(gradient)
        summed_norm = float(torch.nn.utils.get_total_norm(self._gradients))
        norm = self._optimizer.average_and_clip(summed_norm, tokens)
        if math.isfinite(norm):
            self._optimizer.step()
            self._refresh()
        torch._foreach_zero_(self._gradients)
        return norm

    def weights(self) -> Weights:
        return ((name, tensor.detach()) for name, tensor in hf.named_weights(self._model))

    def state(self) -> Weights:
        yield "updates", self._optimizer.updates
        yield from ((f"{slot}/{name}", tensor) for slot, name, tensor in self._optimizer.slots())

    @torch.no_grad()
    def load_state(self, read: Read) -> None:
        self._optimizer.updates = read("updates")
        for slot, name, tensor in self._optimizer.slots():
            tensor.copy_(read(f"{slot}/{name}"))
        self._refresh()

    def _refresh(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter is not self._masters[name]:
                parameter.copy_(self._masters[name])

    def _packed(self, model: Any, pack: Pack) -> Tensor:
        layout = Layout.of(pack.trees(), self._device)
        inputs = objective.to_device(pack.inputs(), self._device)
        hidden = hf.hidden_states(model, inputs, layout.positions, layout)
        head = model.get_output_embeddings().weight
        return objective.target_logprobs(hidden, head, pack, self._config.sampling.temperature)

    def _one_by_one(self, model: Any, pack: Pack) -> Tensor:
        logprobs = []
        for prompt, completions in pack.parts.items():
            for completion in completions:
                ids = np.concatenate([prompt.tokens, completion.tokens])
                tokens, start = objective.to_device(ids, self._device), len(prompt.tokens)
                logits = model(tokens[None, :-1], use_cache=False).logits[0, start - 1 :]
                temperature = self._config.sampling.temperature
                logprobs.append(objective.pick(logits, tokens[start:], temperature))
        return torch.cat(logprobs)


def _master(parameter: Tensor) -> Any:
    """An fp32 twin, into whose gradient the parameter's is moved as soon as it is computed."""
    master = parameter if parameter.dtype == torch.float32 else parameter.detach().float()
    master.grad = torch.zeros_like(master)
    if master is not parameter:
        parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
    return master


def _move_gradient(master: Any, parameter: Tensor) -> None:
    master.grad += parameter.grad
    parameter.grad = None
