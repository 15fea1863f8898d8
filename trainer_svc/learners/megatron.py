"""The Megatron-Core learner."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.models import megatron
from paceline.models.attention import Layout
from paceline.models.files import Read, tensor_reader
from paceline.models.megatron_names import from_hf, to_hf
from paceline.models.spec import ModelSpec
from paceline.types import Floats
from refit.plan import Weights
from trainer_svc.learners import Pass
from trainer_svc.learners.adamw import AdamW
from trainer_svc.learners.objective import Objective, to_device
from trainer_svc.packing import Pack


class MegatronLearner:
    def __init__(self, config: Config, spec: ModelSpec, device: torch.device) -> None:
        self._objective, self._spec, self._device = Objective(config), spec, device
        megatron.join_ranks(device)
        self._model = self._load()
        self._reference = self._load() if config.algorithm.kl else None
        self._ddp = DistributedDataParallel(
            self._model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), self._model
        )
        settings = OptimizerConfig(
            lr=config.trainer.lr, bf16=self._model.config.bf16, params_dtype=spec.dtype
        )
        chain = get_megatron_optimizer(settings, [self._ddp], use_gloo_process_groups=False)
        (self._optimizer,) = chain.chained_optimizers
        masters = {n: getattr(p, "main_param", p) for n, p in self._model.named_parameters()}
        # Megatron's own choice of Adam depends on what is installed, and its state with it.
        self._adam = self._optimizer.optimizer = AdamW(masters, config.trainer)

    def accumulate(self, pack: Pack) -> Pass:
        return self._objective.backward(
            pack, self._forward, lambda p: self._forward(p, self._reference)
        )

    @torch.no_grad()
    def logprobs(self, pack: Pack) -> Floats:
        return self._forward(pack)[:, 0].cpu().numpy()

    @torch.no_grad()
    def step(self, divisor: int, lr: float | None = None) -> float:
        if torch.distributed.get_world_size() > 1:
            self._ddp.finish_grad_sync()
        self._optimizer.prepare_grads()
        summed_norm = float(self._optimizer.get_grad_norm())
        norm = self._adam.prepare(summed_norm, divisor, lr)
        if math.isfinite(norm):
            self._optimizer.step_with_ready_grads()
        self._ddp.zero_grad_buffer()
        self._optimizer.zero_grad()
        return norm

    def weights(self) -> Weights:
        for name, parameter in self._model.named_parameters():
            yield from to_hf(self._spec.config, name, parameter.detach())

    def state(self) -> Iterator[tuple[str, Tensor]]:
        yield "updates", self._adam.updates
        for slot, name, tensor in self._adam.slots():
            for hf_name, part in to_hf(self._spec.config, name, tensor):
                yield f"{slot}/{hf_name}", part

    @torch.no_grad()
    def load_state(self, read: Read) -> None:
        self._adam.updates = read("updates")
        for slot, name, tensor in self._adam.slots():
            tensor.copy_(from_hf(self._spec.config, name, _within(slot, read)))
        for parameter in self._model.parameters():
            parameter.copy_(getattr(parameter, "main_param", parameter))

    @torch.no_grad()
    def _load(self) -> Any:
        read = tensor_reader(self._spec.folder)
        model = megatron.build_model(self._spec, self._device)
        for name, parameter in model.named_parameters():
            tensor = from_hf(self._spec.config, name, read)
            if tensor.shape != parameter.shape:
                raise PacelineError(f"the weights in {self._spec.folder} do not fit its config")
            parameter.copy_(tensor)
        return model

    def _forward(self, pack: Pack, model: Any = None) -> Tensor:
        model, layout = model or self._model, Layout.of(pack.trees(), self._device)
        hidden = megatron.hidden_states(model, to_device(pack.inputs(), self._device), layout)
        return self._objective.picks_from_hidden(hidden, megatron.head_weight(model), pack)


def _within(slot: str, read: Read) -> Read:
    return lambda name: read(f"{slot}/{name}")
