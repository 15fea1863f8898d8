"""Runs Transformers' own layers as one pipeline stage of Megatron's model.

So each architecture's RoPE, sinks, routers and recurrences stay as its authors wrote them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.utils import WrappedTensor
from torch import Tensor, nn

from paceline.models import hf, patches
from paceline.models.architecture import build_model, model_config
from paceline.models.head import decoder_of
from paceline.models.megatron.experts import Experts
from paceline.models.megatron.layers import PackedParams
from paceline.models.megatron.sharding import connect_shards
from paceline.models.moe import Routers
from paceline.models.packed.batch import FORWARD_CONTEXT, ForwardContext, forward_context
from paceline.models.packed.forward import pack
from paceline.models.spec import ModelSpec
from paceline.models.vision.outer import idle_parameters

_META = torch.device("meta")


class Stage(nn.Module):
    """Stands in for Megatron's `TransformerBlock`. The embedding and the head stay Megatron's."""

    layers = ()
    """Megatron's schedule looks for layers of its own here."""
    prepare: Callable[[Any, Tensor], PackedParams]
    """An engine sets this. It describes a step, given Megatron's context and the hidden states."""

    def __init__(self, spec: ModelSpec, config: Any, layers: range, device: torch.device) -> None:
        super().__init__()
        shard = _shard_config(spec, config.tensor_model_parallel_size)
        self.model = build_model(spec, shard, _META, spec.dtype, None)
        pack(self.model)
        dtype = torch.float32 if config.moe_router_dtype else spec.dtype
        self._routers = Routers(self.model, dtype)
        self._config = config
        self._input: Any = None
        _keep_only(self.model, layers)
        decoder, whole = decoder_of(self.model), hf.empty_model(spec, _META)
        for index in layers:
            layer = decoder.layers[index]
            spec.family.narrow_layer(layer, config.tensor_model_parallel_size)
            _fuse_norms(layer)
            connect_shards(layer, decoder_of(whole).layers[index], config)
            for block in [one for one in layer.modules() if hasattr(one, "experts")]:
                block.experts = Experts(block.experts)
            if config.recompute_granularity:
                patches.recompute_activations(layer, self._recomputation_contexts, self._recomputes)
        _allocate(self.model, device)
        _describe_parameters(self.model, whole, config, idle_parameters(whole, bool(spec.vision)))

    def set_input_tensor(self, hidden: Tensor | None) -> None:
        self._input = hidden

    def forward(
        self, hidden_states: Any, inference_context: Any, packed_seq_params: Any, **_: Any
    ) -> Tensor:
        """Takes and returns [positions, batch, hidden], which the layers see as one flat batch."""
        hidden = hidden_states.unwrap() if type(hidden_states) is WrappedTensor else hidden_states
        hidden = self._input if hidden is None else hidden
        step = packed_seq_params or self.prepare(inference_context, hidden)
        rows = hidden.transpose(0, 1)
        embeds = rows.flatten(0, 1)[None]
        inputs = step.images.inputs(embeds) if step.images else {"inputs_embeds": embeds}
        inputs |= {"position_ids": step.positions.unsqueeze(-2), "use_cache": False}
        with self._running(ForwardContext(step.batch), step.replay):
            out = decoder_of(self.model)(**inputs)[0]
        return out.view(rows.shape).transpose(0, 1).contiguous()

    @contextlib.contextmanager
    def _running(self, context: ForwardContext | None, replay: Tensor | None) -> Iterator[None]:
        self._routers.replay = replay
        with forward_context(context):
            yield

    def _recomputes(self) -> bool:
        return bool(self._config.recompute_granularity)  # The learner sets it for each micro-batch.

    def _recomputation_contexts(self) -> tuple[Any, Any]:
        """In a pipeline, other micro-batches come between a forward pass and its recomputation."""
        return contextlib.nullcontext(), self._running(FORWARD_CONTEXT.get(), self._routers.replay)


def _shard_config(spec: ModelSpec, tp_size: int) -> Any:
    config = model_config(spec)
    text = config.get_text_config()
    if not getattr(text, "head_dim", None):  # It would grow as the heads became fewer.
        text.head_dim = spec.dims.head_size
    for size in spec.family.tensor_parallel_sizes:
        setattr(text, size, getattr(text, size) // tp_size)
    return config


def _keep_only(model: Any, layers: range) -> None:
    """Empties the modules that other stages or Megatron hold. They pass their input on."""
    decoder, embedding = decoder_of(model), model.get_input_embeddings()
    others = [layer for index, layer in enumerate(decoder.layers) if index not in layers]
    if not parallel_state.is_pipeline_last_stage():
        others += [one for name, one in decoder.named_children() if "norm" in name]
    if layers.start and decoder is not model.base_model:  # A vision tower is on the first stage.
        others += [one for one in model.base_model.children() if one is not decoder]
    for module in *others, embedding, model.get_output_embeddings():
        module._modules.clear()
        module._parameters.clear()
        module.forward = lambda hidden, *_, **__: hidden
    embedding.weight = torch.empty(0, dtype=model.dtype)  # Images take their dtype from it.
    embedding.forward = functools.partial(_zeros, embedding.embedding_dim, model.dtype)


def _zeros(width: int, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    return tokens.new_zeros(*tokens.shape, width, dtype=dtype)


def _fuse_norms(layer: nn.Module) -> None:
    """Puts torch's RMSNorm, which is one kernel, in place of each that is written like Llama's."""
    for name, norm in list(layer.named_modules()):
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon"):
            fused = nn.RMSNorm(len(norm.weight), norm.variance_epsilon, device=_META)
            fused.weight = norm.weight
            layer.set_submodule(name, fused)


def _allocate(model: Any, device: torch.device) -> None:
    model.to_empty(device=device)
    for module in model.modules():
        if module._non_persistent_buffers_set:  # No file holds these, such as RoPE's frequencies.
            model._init_weights(module)
        for key, buffer in module.named_buffers(recurse=False):  # Routers' biases need float32.
            setattr(module, key, buffer.float())


def _describe_parameters(model: Any, whole: Any, config: Any, idle: set[str]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in idle)
        describe_parameter(name, parameter, whole.get_parameter(name).shape, config)


def describe_parameter(name: str, parameter: Any, whole: tuple[int, ...], config: Any) -> None:
    """Tells Megatron over which ranks to sum a gradient, and whether they hold copies or shards."""
    has_expert_group = config.tensor_model_parallel_size * config.expert_model_parallel_size > 1
    is_expert = ".experts." in name
    is_shard = is_expert or parameter.shape != whole
    parameter.tensor_model_parallel, parameter.sequence_parallel = is_shard, not is_shard
    parameter.allreduce = not (is_expert and has_expert_group)
