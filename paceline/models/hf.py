"""Builds and runs Transformers models, with Paceline's attention where a family allows it."""

import threading
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from paceline.errors import PacelineError, first_line
from paceline.models.loading import InitialWeights
from paceline.models.spec import ModelSpec
from paceline.models.vision import MultiModalInputs
from paceline.models.weights import Weights

# While Transformers builds a model, it turns tying off and changes the dtype for the whole process.
_BUILDING = threading.Lock()


class Attention(Protocol):
    """Knows which tokens of a flat batch may see which."""

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor: ...


@torch.compiler.disable  # Compiled code would be specialised for each layer's index.
def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, batch: Attention, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))
    # Qwen2-MoE does not pass its window on: it leaves that to a mask, and there is none here.
    window = options.get("sliding_window", getattr(module, "sliding_window", None))
    return batch.attend(module.layer_idx, q, k, v, options.get("scaling"), window)[None], None


transformers.AttentionInterface.register("paceline", _attention)


def is_packable(spec: ModelSpec) -> bool:
    """Returns whether sequences can share a flat batch. Two kinds of RoPE depend on its longest."""
    rope = (getattr(spec.config, "rope_parameters", None) or {}).get("rope_type")
    return spec.family.packed_attention and rope not in ("dynamic", "longrope")


@dataclass(frozen=True)
class _LazyTensor:
    """Transformers reads this as it does a slice of a file, so no second copy piles up."""

    initial: InitialWeights
    name: str

    def __getitem__(self, where: Any) -> Tensor:
        return self.initial.read(self.name)[where]


def load_model(spec: ModelSpec, device: torch.device) -> Any:
    """Loads the initial weights, dequantised. Raises if any is missing."""
    initial, empty = InitialWeights(spec), empty_model(spec, torch.device("meta"))
    options = _options(spec) | {"config": empty.config, "output_loading_info": True}
    if initial.is_quantized:
        options["state_dict"] = {name: _LazyTensor(initial, name) for name in initial.names}
    try:
        with _BUILDING:
            source = None if initial.is_quantized else spec.folder
            model, report = type(empty).from_pretrained(source, **options)
    except Exception as error:
        cause = first_line(error)
        raise PacelineError(f"cannot load the weights in {spec.folder}: {cause}") from None
    if missing := sorted(report["missing_keys"]):
        raise PacelineError(f"the weights in {spec.folder} lack {missing[0]}")
    # Nothing is padded here, and the pad id is often a real token, whose row must learn too.
    model.get_input_embeddings().padding_idx = None
    return model.to(device).eval()  # No dropout: the sampler has none either.


def empty_model(spec: ModelSpec, device: torch.device) -> Any:
    """Returns a model with uninitialised weights."""
    config = spec.config.get_text_config() if is_text_part(spec) else spec.config
    config = type(config).from_dict(config.to_dict())
    with _BUILDING:
        with device, no_init_weights():
            model = _auto_class(spec).from_config(config, **_options(spec))
        model.tie_weights()
    return model.eval().requires_grad_(False)


def is_text_part(spec: ModelSpec) -> bool:
    """Returns whether only the language model of a larger one is loaded, as with Qwen3.5."""
    loaded = _auto_class(spec)._model_mapping[type(spec.config)]
    return loaded.config_class is spec.config.sub_configs.get("text_config")


def _auto_class(spec: ModelSpec) -> Any:
    if spec.vision:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _options(spec: ModelSpec) -> dict[str, Any]:
    attention: Any = "paceline" if is_packable(spec) else None
    if getattr(spec.config.get_text_config(), "attn_logit_softcapping", None):
        attention = "eager"  # Transformers 5.17 would choose SDPA, which drops the cap unannounced.
    if spec.vision:
        attention = {"": "sdpa", "vision_config": "sdpa", "text_config": attention}
    return {"dtype": spec.dtype, "attn_implementation": attention}


def hidden_states(
    model: Any,
    tokens: Tensor,
    positions: Tensor,
    batch: Attention,
    multimodal_inputs: MultiModalInputs | None = None,
) -> Tensor:
    """Runs a packable model on a flat batch, and returns [tokens, hidden]."""
    decoder = getattr(model.base_model, "language_model", model.base_model)
    inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
    inputs = multimodal_inputs.inputs(model, tokens, positions) if multimodal_inputs else inputs
    return decoder(**inputs, use_cache=False, batch=batch).last_hidden_state[0]


def named_weights(model: Any) -> Weights:
    """Yields parameters and persistent buffers. A tied head appears once, as the embedding."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def weight_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor in one whole version of this model."""
    model = empty_model(spec, torch.device("meta"))
    return {name: tuple(tensor.shape) for name, tensor in named_weights(model)}


@torch.no_grad()
def assign_weights(model: Any, weights: Weights) -> None:
    targets = dict(named_weights(model))
    for name, tensor in weights:
        if targets[name].dtype == tensor.dtype:
            targets[name].copy_(tensor)
        else:  # The sender keeps this one in another precision, such as an fp32 router.
            targets[name].data = tensor.to(targets[name].device, copy=True)
