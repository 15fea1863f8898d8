"""Trains with Megatron-Core's model, pipeline schedule and distributed optimizer."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from paceline.config import Config
from paceline.models.blocks import Block
from paceline.models.lora.layout import AdapterLayout
from paceline.models.lora.targets import adapter_layout
from paceline.models.megatron.build import build_model
from paceline.models.megatron.loader import AdapterLoader, WeightLoader
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights
from paceline.types import Floats
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.adamw import AdamW
from trainer_svc.learners.base import ForwardOutput
from trainer_svc.learners.context_shard import context_group
from trainer_svc.learners.initial_adapters import InitialAdapters, ReferenceAdapters
from trainer_svc.learners.logprobs import Objective, TargetLogprobs, as_forward_output
from trainer_svc.learners.megatron.forward import forward


class MegatronLearner:
    """Trains with data, tensor, sequence, context, pipeline and expert parallelism."""

    frozen_buffer: Tensor | None = None

    def __init__(self, config: Config, spec: ModelSpec, device: torch.device) -> None:
        self._config, self._spec, self._device = config, spec, device
        self._objective, self.is_sharded = Objective(config), config.trainer.splits_model
        self._model, layout = self._load(), adapter_layout(spec, config.lora)
        self._reference = self._load() if config.algorithm.kl and not layout else None
        self.dp_rank = parallel_state.get_data_parallel_rank() // config.trainer.context_parallel
        self._context_group = context_group(config.trainer)
        self._loader = self._adapt(layout) if layout else WeightLoader(self._model, spec)
        self._parameters = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        sharded = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True
        )
        self._ddp = DistributedDataParallel(self._model.config, sharded, self._model)
        settings = OptimizerConfig(
            lr=config.trainer.lr,
            bf16=self._model.config.bf16,
            params_dtype=spec.dtype,
            use_distributed_optimizer=True,
        )
        self._optimizer = get_megatron_optimizer(
            settings, [self._ddp], use_gloo_process_groups=False
        )
        shards = list(self._shards())
        self._spans = {name: span for name, span, _ in shards}
        # Megatron's own choice of Adam depends on what is installed, and its state with it.
        masters = {name: master for name, _, master in shards}
        self._adam = AdamW(masters, self._parameters, config.trainer)
        self._initial: ReferenceAdapters | None = None
        if layout:
            self.load_state(InitialAdapters(config, layout).fill)
            if config.algorithm.kl:
                self._initial = ReferenceAdapters(list(self._parameters.values()))

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> list[ForwardOutput]:
        references = self._references(micro_batches) if self._config.algorithm.kl else []

        def loss(index: int, policy: TargetLogprobs) -> tuple[Tensor, Tensor]:
            reference = references[index] if references else None
            return self._objective.loss(micro_batches[index], policy, reference)

        return [as_forward_output(output) for output in self._run(self._model, micro_batches, loss)]

    def logprobs(self, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        return [one.logprobs.cpu().numpy() for one in self._infer(self._model, micro_batches)]

    @torch.no_grad()
    def step(self, loss_denominator: int, lr: float | None = None) -> float:
        finalize_model_grads([self._ddp])
        self._optimizer.prepare_grads()
        total_norm = float(self._optimizer.get_grad_norm())
        norm = self._adam.average_and_clip(total_norm, loss_denominator, lr)
        if math.isfinite(norm):
            self._adam.step()
            self._copy_masters_to_model()
        self.clear_gradient()
        return norm

    def clear_gradient(self) -> None:
        self._ddp.zero_grad_buffer()
        self._optimizer.zero_grad()

    def weights(self) -> Weights:
        return self._loader.weights()

    def state(self) -> Iterator[Block]:
        def locate(name: str, flat: Tensor) -> Iterator[Block]:
            return self._loader.blocks(name, flat, self._spans[name], with_copies=False)

        return self._adam.blocks(locate, with_updates=not dist.get_rank())

    @torch.no_grad()
    def load_state(self, fill: Callable[[Block], None]) -> None:
        def locate(name: str, flat: Tensor) -> Iterator[Block]:
            return self._loader.blocks(name, flat, self._spans[name], with_copies=True)

        self._adam.load_blocks(locate, fill)
        self._copy_masters_to_model()

    def tensors(self) -> Iterator[Tensor]:
        yield from self._model.parameters()
        yield from (parameter.main_grad for parameter in self._parameters.values())
        yield from self._initial.copies if self._initial else ()
        yield from self._adam.tensors()
        yield from self._reference.parameters() if self._reference else ()

    @torch.no_grad()
    def _load(self) -> Any:
        trainer = self._config.trainer
        options: dict[str, Any] = {
            "sequence_parallel": trainer.parallel.tensor > 1,
            "moe_router_dtype": "fp32" if trainer.router_dtype == "float32" else None,
            # Gradients are summed over ranks, never averaged: the step divides by its own count.
            "calculate_per_token_loss": True,
            "gradient_accumulation_fusion": True,
        }
        if trainer.recompute:
            options |= {"recompute_granularity": "full", "recompute_method": "uniform"}
            options |= {"recompute_num_layers": 1}
        model = build_model(self._spec, self._device, trainer.parallel, **options)
        WeightLoader(model, self._spec).load_initial()
        return model

    def _adapt(self, layout: AdapterLayout) -> WeightLoader:
        if self._model.pre_process:  # Megatron recomputes only layers whose input needs a gradient.
            self._model.embedding.register_forward_hook(_require_gradient)
        return AdapterLoader(self._model, self._spec, layout, layout.scale)

    def _references(self, micro_batches: Sequence[MicroBatch]) -> list[TargetLogprobs]:
        with self._initial.in_place() if self._initial else contextlib.nullcontext():
            return self._infer(self._reference or self._model, micro_batches)

    def _copy_masters_to_model(self) -> None:
        for part in self._optimizer.chained_optimizers:
            part._copy_main_params_to_model_params()
        self._ddp.start_param_sync(force_sync=True)

    def _shards(self) -> Iterator[tuple[str, slice, Tensor]]:
        """Yields the flat span of each parameter that this rank optimises, and its fp32 master."""
        for part in self._optimizer.chained_optimizers:
            indices = getattr(part, "model_param_group_index_map", {})
            for name, parameter in self._parameters.items():
                if parameter in indices:
                    group, index = indices[parameter]
                    span = part._get_model_param_range_map(parameter)["param"]
                    master = part.optimizer.param_groups[group]["params"][index]
                    yield name, slice(span.start, span.end), master

    @torch.no_grad()
    def _infer(self, model: Any, micro_batches: Sequence[MicroBatch]) -> list[TargetLogprobs]:
        return self._run(model, micro_batches, lambda _, policy: (policy.logprobs.sum(), policy))

    def _run(self, model: Any, micro_batches: Sequence[MicroBatch], loss: Callable) -> list[Any]:
        """Runs Megatron's schedule. `loss(index, policy)` gives a loss, and what to return."""

        def forward_step(indices: Iterator[int], _: Any) -> tuple[Any, Callable]:
            index = next(indices)
            recomputes = self._config.trainer.recomputes(micro_batches[index].size)
            model.config.recompute_granularity = "full" if recomputes else None

            def loss_func(policy: TargetLogprobs) -> tuple[Tensor, Tensor, Any]:
                summed, output = loss(index, policy)
                return summed, torch.tensor(0, dtype=torch.int), output

            output = forward(
                model, micro_batches[index], self._objective, self._spec, self._context_group
            )
            return output, loss_func

        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(range(len(micro_batches))),
            model=[model],
            num_microbatches=len(micro_batches),
            seq_length=1,  # The stages tell each other their shapes.
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )


def _require_gradient(_: Any, __: Any, embeddings: Tensor) -> Tensor:
    return embeddings.detach().requires_grad_(torch.is_grad_enabled())
