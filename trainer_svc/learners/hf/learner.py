"""Trains with Transformers' own model code."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from paceline.config import Config
from paceline.models import hf, patches
from paceline.models.blocks import Block
from paceline.models.initial_blocks import load_in_blocks
from paceline.models.lora.layers import add_adapters
from paceline.models.lora.targets import adapter_layout
from paceline.models.moe import Routers
from paceline.models.packed.forward import compile_for_training, pack, recomputation_contexts
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights
from paceline.types import Floats
from refit.resident import allocate_in_one_buffer
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.adamw import AdamW
from trainer_svc.learners.base import ForwardOutput
from trainer_svc.learners.hf import fsdp
from trainer_svc.learners.hf.forward import Forward
from trainer_svc.learners.initial_adapters import InitialAdapters, ReferenceAdapters
from trainer_svc.learners.logprobs import TargetLogprobs, as_forward_output

log = logging.getLogger(__name__)


class TransformersLearner:
    """Trains any Transformers causal LM. On several ranks, FSDP2 shards it."""

    def __init__(self, config: Config, spec: ModelSpec, device: torch.device) -> None:
        self._config, self._spec, self._device = config, spec, device
        self._ranks = config.trainer.ranks
        self._rank = dist.get_rank() if self._ranks > 1 else 0
        self.dp_rank = self._rank // config.trainer.context_parallel
        self.is_sharded, self._recomputes = self._ranks > 1, False
        self._run = Forward(config, spec, device, self.is_sharded)
        path = self._run.path
        log.log(logging.INFO if path.is_packed else logging.WARNING, "The learner takes %s", path)
        self._layout = layout = adapter_layout(spec, config.lora)
        self.frozen_buffer: Tensor | None = None
        self._root = self._load()
        self._model = self._root.model
        self._reference = self._load() if config.algorithm.kl and not layout else None
        if path.is_packed:
            for root in filter(None, [self._root, self._reference]):
                pack(root.model)
        self._parameters = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        master = _shard_as_master if self.is_sharded else _master
        self._masters = {name: master(p) for name, p in self._parameters.items()}
        self._gradients = [master.grad for master in self._masters.values()]
        self._optimizer = AdamW(self._masters, self._parameters, config.trainer)
        self._initial: ReferenceAdapters | None = None
        if layout:
            self.load_state(InitialAdapters(config, layout).fill)
            if config.algorithm.kl:
                factors = self._masters if self.is_sharded else self._parameters
                self._initial = ReferenceAdapters(list(factors.values()))

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> list[ForwardOutput]:
        outputs = []
        for micro_batch in micro_batches:
            reference = self._reference_forward(micro_batch) if self._config.algorithm.kl else None
            policy = self._forward(self._root, micro_batch)
            loss, output = self._run.objective.loss(micro_batch, policy, reference)
            loss.backward()
            outputs.append(output)
        return [as_forward_output(output) for output in outputs]  # Reading one waits for the GPU.

    @torch.no_grad()
    def logprobs(self, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        return [self._forward(self._root, one).logprobs.cpu().numpy() for one in micro_batches]

    @torch.no_grad()
    def step(self, loss_denominator: int, lr: float | None = None) -> float:
        squared = torch.nn.utils.get_total_norm(self._gradients).double() ** 2
        if self.is_sharded:
            dist.all_reduce(squared)
        norm = self._optimizer.average_and_clip(float(squared.sqrt()), loss_denominator, lr)
        if math.isfinite(norm):
            self._optimizer.step()
            self._copy_masters_to_model()
        self.clear_gradient()
        return norm

    def clear_gradient(self) -> None:
        torch._foreach_zero_(self._gradients)

    def weights(self) -> Weights:
        for name, tensor in (
            self._parameters.items() if self._layout else hf.named_weights(self._model)
        ):
            if self.is_sharded and name in self._masters:
                local = self._masters[name].to(self._spec.dtype)
                tensor = fsdp.full_tensor(local, self._parameters[name])
            elif isinstance(tensor, DTensor):  # A frozen one, such as a tower without images.
                tensor = tensor.full_tensor().to(self._spec.dtype)
            yield name, tensor.detach()

    def state(self) -> Iterator[Block]:
        return self._optimizer.blocks(self._locate, with_updates=not self._rank)

    @torch.no_grad()
    def load_state(self, fill: Callable[[Block], None]) -> None:
        self._optimizer.load_blocks(self._locate, fill)
        self._copy_masters_to_model()

    def tensors(self) -> Iterator[Tensor]:
        for root in filter(None, [self._root, self._reference]):
            yield from map(fsdp.local, root.parameters())
        yield from (*self._gradients, *self._optimizer.tensors())
        yield from self._initial.copies if self._initial else ()

    def _load(self) -> fsdp.Root:
        if self._ranks == 1 and not self._layout:
            return self._wrap(hf.load_model(self._spec, self._device))
        return load_in_blocks(self._spec, self._device, self._wrap, fsdp.block_of)

    def _wrap(self, model: Any) -> fsdp.Root:
        if self._layout:
            if not self.is_sharded:
                self.frozen_buffer = allocate_in_one_buffer(model, self._device)
            add_adapters(model, self._layout, scale=self._layout.scale)
        root = fsdp.Root(model, Routers(model, getattr(torch, self._config.trainer.router_dtype)))
        if self._device.type == "cuda" and self._spec.dtype != torch.float32:
            compile_for_training(model)
        if self._config.trainer.recompute:
            for layer in fsdp.layers_of(model):
                patches.recompute_activations(
                    layer, recomputation_contexts, lambda: self._recomputes
                )
        if self.is_sharded:
            fsdp.shard(root, self._spec.dtype, self._device)
        return root

    def _locate(self, name: str, local: Tensor) -> list[Block]:
        return [fsdp.block_of(name, self._parameters[name], local)]

    def _copy_masters_to_model(self) -> None:
        for name, parameter in self._parameters.items():
            if not self.is_sharded and parameter is not self._masters[name]:
                parameter.copy_(self._masters[name])

    @torch.no_grad()
    def _reference_forward(self, micro_batch: MicroBatch) -> TargetLogprobs:
        with self._initial.in_place() if self._initial else contextlib.nullcontext():
            return self._forward(self._reference or self._root, micro_batch)

    def _forward(self, root: fsdp.Root, micro_batch: MicroBatch) -> TargetLogprobs:
        self._recomputes = self._config.trainer.recomputes(micro_batch.size)
        return root(functools.partial(self._run, micro_batch))


def _master(parameter: Tensor) -> Any:
    """Returns an fp32 master weight, which takes each gradient as soon as it is computed."""
    master = parameter if parameter.dtype == torch.float32 else parameter.detach().float()
    master.grad = torch.zeros_like(master)
    if master is not parameter:
        parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
    return master


def _move_gradient(master: Any, parameter: Tensor) -> None:
    master.grad += parameter.grad
    parameter.grad = None


def _shard_as_master(parameter: Any) -> Any:
    """Returns the local shard as a master weight. FSDP adds each pass's gradient to its own."""
    parameter.grad = torch.zeros_like(parameter)
    master = parameter.detach().to_local()
    master.grad = parameter.grad.to_local()
    return master
