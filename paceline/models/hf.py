"""Builds and loads Transformers models, and names their weights."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.errors import PacelineError, first_line
from paceline.models.architecture import BUILDING, build_model, model_config
from paceline.models.loading import InitialWeights
from paceline.models.spec import ModelSpec
from paceline.models.vision.outer import idle_parameters
from paceline.models.weights import Weights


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
    options = {"config": empty.config, "dtype": spec.dtype, "output_loading_info": True}
    options["attn_implementation"] = _attention(spec)
    if initial.is_quantized:
        options["state_dict"] = {name: _LazyTensor(initial, name) for name in initial.names}
    try:
        with BUILDING:
            source = None if initial.is_quantized else spec.folder
            model, report = type(empty).from_pretrained(source, **options)
    except Exception as error:
        cause = first_line(error)
        raise PacelineError(f"cannot load the weights in {spec.folder}: {cause}") from None
    if missing := sorted(report["missing_keys"]):
        raise PacelineError(f"the weights in {spec.folder} lack {missing[0]}")
    prepare_for_training(model, spec)
    return model.to(device).eval()  # No dropout: the sampler has none either.


def prepare_for_training(model: Any, spec: ModelSpec) -> None:
    # Nothing is padded here, and the pad id is often a real token, whose row must learn too.
    model.get_input_embeddings().padding_idx = None
    for name in idle_parameters(model, bool(spec.vision)):
        model.get_parameter(name).requires_grad_(False)


def stays_in_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Returns whether Transformers loads this tensor in float32, when the model is in `dtype`."""
    return any(re.search(part.replace("*", ".*"), name) for part in model._get_dtype_plan(dtype))


def empty_model(spec: ModelSpec, device: torch.device) -> Any:
    """Returns a model with uninitialised weights."""
    return build_model(spec, model_config(spec), device, spec.dtype, _attention(spec))


def _attention(spec: ModelSpec) -> str | None:
    """Names the attention of the slow path. Transformers 5.17's SDPA drops a cap unannounced."""
    is_capped = getattr(spec.config.get_text_config(), "attn_logit_softcapping", None)
    return "eager" if is_capped else None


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
