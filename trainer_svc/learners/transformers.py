"""The learner for any Transformers causal LM."""

import copy
import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import Config
from paceline.models import hf
from paceline.models.attention import Layout
from paceline.models.files import Read
from paceline.models.lora import Adapters
from paceline.models.spec import ModelSpec
from paceline.types import Floats
from refit.plan import Weights
from trainer_svc.learners import Pass
from trainer_svc.learners.adamw import AdamW
from trainer_svc.learners.objective import Objective, to_device
from trainer_svc.packing import Pack


class TransformersLearner:
    def __init__(self, config: Config, spec: ModelSpec, device: torch.device) -> None:
        self._objective, self._device = Objective(config), device
        self._forward = self._packed if hf.is_packable(spec) else self._one_by_one
        self._model = hf.load_model(spec, device)
        self._adapters = Adapters(self._model, config.lora) if config.lora.rank else None
        needs_copy = config.algorithm.kl and not self._adapters
        self._initial = copy.deepcopy(self._model) if needs_copy else None
        self._parameters = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        self._masters = {name: _master(p) for name, p in self._parameters.items()}
        self._gradients = [master.grad for master in self._masters.values()]
        self._optimizer = AdamW(self._masters, config.trainer)

    def accumulate(self, pack: Pack) -> Pass:
        return self._objective.backward(
            pack, lambda p: self._forward(self._model, p), self._reference
        )

    @torch.no_grad()
    def logprobs(self, pack: Pack) -> Floats:
        return self._forward(self._model, pack)[:, 0].cpu().numpy()

    @torch.no_grad()
    def step(self, divisor: int, lr: float | None = None) -> float:
        if dist.is_initialized() and dist.get_world_size() > 1:
            for gradient in self._gradients:
                dist.all_reduce(gradient)
        summed_norm = float(torch.nn.utils.get_total_norm(self._gradients))
        norm = self._optimizer.prepare(summed_norm, divisor, lr)
        if math.isfinite(norm):
            self._optimizer.step()
            self._refresh()
        torch._foreach_zero_(self._gradients)
        return norm

    def weights(self) -> Weights:
        if self._adapters:
            return self._adapters.merged_weights()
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

    def _reference(self, pack: Pack) -> Tensor:
        if not self._adapters:
            return self._forward(self._initial, pack)
        with self._adapters.disabled():
            return self._forward(self._model, pack)

    def _packed(self, model: Any, pack: Pack) -> Tensor:
        layout, inputs = (
            Layout.of(pack.trees(), self._device),
            to_device(pack.inputs(), self._device),
        )
        hidden = hf.hidden_states(model, inputs, layout.positions, layout)
        return self._objective.picks_from_hidden(hidden, model.get_output_embeddings().weight, pack)

    def _one_by_one(self, model: Any, pack: Pack) -> Tensor:
        runs = [run for p, cs in pack.parts.items() for c in cs for run in c.sequences(p)]
        counts, picks = [len(places) for _, places in runs], []
        labels = (part.split(counts) for part in self._objective.labels(pack, self._device))
        for (tokens, places), *own in zip(runs, *labels, strict=True):
            logits = model(to_device(tokens, self._device)[None], use_cache=False).logits[0]
            chosen = logits[to_device(places, self._device)]
            picks.append(self._objective.picks_from_logits(chosen, *own))
        return torch.cat(picks)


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
