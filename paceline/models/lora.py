"""Adds LoRA through peft. Engines get the adapters merged in, so none of them knows of LoRA."""

import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from paceline.config.schema import LoraConfig, ModelConfig
from paceline.errors import PacelineError, first_line
from paceline.models.families.registry import family_of
from paceline.models.head import decoder_of
from paceline.models.hf import named_weights
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights

_VARIANTS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
)
_CHANGES_THE_MODEL = "pissa", "olora", "corda", "loftq", "lora_ga"
"""Adapters that were initialised in these ways belong to other weights than the model's files."""


class Adapters:
    """Puts adapters into the named layers of a model, and freezes the rest of it."""

    def __init__(self, model: Any, settings: LoraConfig, layers: list[str]) -> None:
        import peft

        assert settings.rank
        self._weights = list(named_weights(model))  # peft renames them.
        self._layers = {name: model.get_submodule(name) for name in layers}
        config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
            target_modules=list(self._layers),
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in self._layers.values()),
            task_type="CAUSAL_LM",
        )
        self._model, self._peft = model, peft.get_peft_model(model, config).eval()
        self._parameters = {n: p for n, p in self._peft.named_parameters() if p.requires_grad}
        self._start: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def initial(self) -> Iterator[None]:
        """Makes the model compute what it did before the run's first step."""
        self._swap_with_start()
        try:
            with contextlib.nullcontext() if self._start else self._peft.disable_adapter():
                yield
        finally:
            self._swap_with_start()

    def _swap_with_start(self) -> None:
        for name, other in self._start.items():
            parameter = self._parameters[name]
            parameter.data, self._start[name] = other, parameter.data

    @torch.no_grad()
    def merged_weights(self) -> Weights:
        """Yields merged weights under the plain model's names, and leaves the frozen ones alone."""
        for name, tensor in self._weights:
            layer, _, kind = name.rpartition(".")
            if layer in self._layers and kind == "weight":
                delta = self._model.get_submodule(layer).get_delta_weight("default")
                yield name, (tensor.float() + delta).to(tensor.dtype)
            else:
                yield name, tensor.detach()

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Starts from a peft folder's adapters. Layers that it lacks keep their fresh ones."""
        own = self._peft.peft_config["default"]
        rescale = saved_scale(folder, own.r) / (own.lora_alpha / own.r)
        try:
            saved = safetensors.torch.load_file(folder / "adapter_model.safetensors")
        except (OSError, safetensors.SafetensorError) as error:
            raise PacelineError(f"lora.start: cannot load {folder}: {first_line(error)}") from None
        for name, tensor in saved.items():
            parameter = self._parameters.get(re.sub(r"\.weight$", ".default.weight", name))
            if parameter is None or parameter.shape != tensor.shape:
                raise PacelineError(
                    f"lora.start: no adapter of this model and lora.targets fits {name}"
                )
            parameter.copy_(tensor.float() * (rescale if ".lora_B." in name else 1))
        self._start = {name: parameter.clone() for name, parameter in self._parameters.items()}

    def save(self, folder: Path, base: ModelConfig) -> None:
        config = self._peft.peft_config["default"]
        config.base_model_name_or_path, config.revision = base.name, base.revision
        self._peft.save_pretrained(str(folder), save_embedding_layers=False)


def saved_scale(folder: Path, rank: int) -> float:
    """Returns the factor on a peft folder's adapters. Raises unless they are plain, of `rank`."""
    try:
        saved = json.loads((folder / "adapter_config.json").read_bytes())
        kind, found, alpha = saved["peft_type"], saved["r"], float(saved["lora_alpha"])
    except (OSError, ValueError, LookupError, TypeError):
        raise PacelineError(f"lora.start: {folder} has no adapter_config.json of LoRA") from None
    unusual = [key for key in _VARIANTS if saved.get(key)] + [kind] * (kind != "LORA")
    if str(start := saved.get("init_lora_weights")).startswith(_CHANGES_THE_MODEL):
        unusual.append(start)
    if unusual:
        raise PacelineError(f"lora.start: {folder} is not plain LoRA, as it uses {unusual[0]}")
    if found != rank:
        raise PacelineError(f"lora.start: {folder} has rank {found}, so set lora.rank={found}")
    return alpha / (rank**0.5 if saved.get("use_rslora") else rank)


def target_layers(model: Any, spec: ModelSpec, wanted: tuple[str, ...]) -> list[str]:
    """Returns the names of the layers that `lora.targets` means: by default, all that can."""
    usable = _adaptable(model, spec)
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in usable):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in usable}))
            raise PacelineError(
                f"lora.targets: {target} is none of this model's layers: {known}. "
                "No other can take an adapter"
            )
    ends = tuple(f".{target}" for target in wanted) or ""
    return [name for name in usable if f".{name}".endswith(ends)]


def _adaptable(model: Any, spec: ModelSpec) -> list[str]:
    """Returns the linear layers whose adapter would compute what its merged weight does."""
    excluded = family_of(model.config.model_type).lora_excluded
    # The head is left out: it is often the embedding too, and is multiplied by chunks.
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
    }
    layers = {name: one for name, one in layers.items() if name.rpartition(".")[2] not in excluded}
    trace = _Trace(layers)
    trace.run(model)
    if spec.vision:  # Text alone does not reach the tower.
        of_text = set(decoder_of(model).modules())
        trace.called |= {name for name, layer in layers.items() if layer not in of_text}
    # So few tokens reach only some of the experts.
    reached = [name for name in layers if name in trace.called or ".experts." in name]
    return [name for name in reached if name not in trace.bypassed]


class _Trace(TorchFunctionMode):
    """Finds how a model uses its linear layers. An adapter acts only when its layer is called."""

    def __init__(self, layers: dict[str, Any]) -> None:
        super().__init__()
        self.called: set[str] = set()
        """The layers that were called and returned their product, as some subclasses do not."""
        self.bypassed: set[str] = set()
        """The layers whose weight was computed with from outside, as Mamba's `dt_proj` is."""
        self._layers, self._inside = layers, ""
        self._owners: dict[int, set[str]] = defaultdict(set)
        for name, layer in layers.items():
            self._owners[id(layer.weight)].add(name)

    @torch.no_grad()
    def run(self, model: Any) -> None:
        with contextlib.ExitStack() as hooks, self:
            for name, layer in self._layers.items():
                enter, leave = (functools.partial(f, name) for f in (self._enter, self._leave))
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(leave))
            model(torch.arange(4, device=model.device)[None], use_cache=False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):  # Asking a weight for its dtype or shape does no harm.
            for argument in *args, *(kwargs or {}).values():
                self.bypassed |= self._owners.get(id(argument), set()) - {self._inside}
        return result

    def _enter(self, name: str, *_: Any) -> None:
        self._inside = name

    def _leave(self, name: str, layer: Any, inputs: Any, output: Any) -> None:
        self._inside = ""
        width = layer.nf if isinstance(layer, Conv1D) else layer.out_features
        if isinstance(output, Tensor) and output.shape[-1] == width:
            self.called.add(name)
