"""Finds the weights that can take an adapter. It needs the model's config, and no weights."""

import contextlib
import functools
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from paceline.config.schema import ALL_LINEAR, EXPERTS, LoraConfig
from paceline.errors import PacelineError
from paceline.kernels.experts import can_run
from paceline.models import hf
from paceline.models.head import decoder_of
from paceline.models.lora.layout import ONLY_BY_NAME, AdapterLayout, Target
from paceline.models.packed.forward import route_recurrent_layers
from paceline.models.spec import ModelSpec
from paceline.models.vision.outer import idle_parameters
from paceline.torch_utils.devices import one_cpu_thread

_PRODUCTS = F.linear, torch.addmm, torch.bmm, Tensor.matmul, Tensor.__matmul__


def adapter_layout(spec: ModelSpec, settings: LoraConfig) -> AdapterLayout | None:
    """Returns the adapters that the settings ask for, or None without `lora.rank`."""
    if not settings.rank:
        return None
    model = hf.empty_model(spec, torch.device("meta"))
    targets = candidates(model)
    usable = _adaptable(model, spec)
    linears = [target for target in targets if target.layer in usable]
    usual = [target for target in linears if not target.layer.endswith(ONLY_BY_NAME)]
    named = {ALL_LINEAR: usual, EXPERTS: [target for target in targets if target.experts]}
    chosen = set[Target]()
    for wanted in settings.targets or [ALL_LINEAR]:
        if not (found := named.get(wanted, [one for one in linears if _is_named(one, wanted)])):
            known = sorted({target.layer.rpartition(".")[2] for target in linears})
            known += [EXPERTS] if named[EXPERTS] else []
            raise PacelineError(
                f"lora.targets: {wanted} is none of this model's layers: {', '.join(known)}. "
                "No other can take an adapter"
            )
        chosen.update(found)
    return layout_of([target for target in targets if target in chosen], settings)


def layout_of(targets: list[Target], settings: LoraConfig) -> AdapterLayout:
    assert settings.rank
    scale = (settings.alpha or 2 * settings.rank) / settings.rank
    return AdapterLayout(settings.rank, scale, targets)


def candidates(model: Any) -> list[Target]:
    """Returns each linear layer's weight, whether or not an adapter would act, and the experts'."""
    found = []
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            found.append(Target(f"{name}.weight", module.nx, module.nf, is_transposed=True))
        elif isinstance(module, nn.Linear):
            found.append(Target(f"{name}.weight", module.in_features, module.out_features))
        elif can_run(module):
            for key, weight in module.named_parameters():
                if weight.ndim == 3:
                    count, outputs, inputs = (weight.mT if module.is_transposed else weight).shape
                    found.append(
                        Target(f"{name}.{key}", inputs, outputs, module.is_transposed, count)
                    )
    return found


def _is_named(target: Target, wanted: str) -> bool:
    return f".{target.layer}".endswith(f".{wanted}")


def _adaptable(model: Any, spec: ModelSpec) -> set[str]:
    """Returns the linear layers on which an adapter would act."""
    head = set(model.get_output_embeddings().modules())  # It is often the embedding too.
    excluded, idle = spec.family.lora_excluded, idle_parameters(model, bool(spec.vision))
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer not in head
        if name.rpartition(".")[2] not in excluded and f"{name}.weight" not in idle
    }
    trace = _Trace(_hollow(model), layers)
    trace.run()
    if spec.vision:  # Text alone does not reach the tower.
        of_text = set(decoder_of(model).modules())
        trace.called |= {name for name, layer in layers.items() if layer not in of_text}
    # So few tokens reach only some of the experts.
    return {name for name in layers if name in trace.called or ".experts." in name} - trace.bypassed


def _hollow(model: Any) -> Any:
    """Moves a model from the meta device to the CPU, as zeros whose matrices take no memory."""
    for tensor in *model.parameters(), *model.buffers():
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        zeros = torch.zeros(tensor.shape[-1:], dtype=dtype).expand(tensor.shape)
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(zeros, False) if is_parameter else zeros)
    for module in model.modules():
        if isinstance(getattr(module, "chunk_size", None), int):
            module.chunk_size = 8  # Mamba-2's plain scan takes GiBs at its usual size.
    model.set_experts_implementation("eager")  # It takes one expert's matrix at a time.
    route_recurrent_layers(model)  # This keeps the GPU's kernels away from the CPU's tensors.
    return model


class _Trace(TorchFunctionMode):
    """Finds how a model uses its linear layers. An adapter acts only when its layer is called."""

    def __init__(self, model: Any, layers: dict[str, Any]) -> None:
        super().__init__()
        self.called: set[str] = set()
        """The layers that were called and returned their product, as some subclasses do not."""
        self.bypassed: set[str] = set()
        """The layers whose weight was computed with from outside, as Mamba's `dt_proj` is."""
        self._model, self._layers, self._inside = model, layers, ""
        self._owners: dict[int, set[str]] = defaultdict(set)
        for name, layer in layers.items():
            self._owners[id(layer.weight)].add(name)

    @torch.no_grad()
    def run(self) -> None:
        with contextlib.ExitStack() as hooks, one_cpu_thread(), self:
            for name, layer in self._layers.items():
                enter, leave = (functools.partial(f, name) for f in (self._enter, self._leave))
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(leave))
            self._model(torch.arange(4)[None], use_cache=False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The weights are zeros. Computing with one would lay it out in full, for seconds in all.
        if func is F.embedding:
            result = args[1].new_zeros(*args[0].shape, args[1].shape[1])
        elif func in _PRODUCTS and not kwargs:
            shaped = func(*(one.to("meta") if isinstance(one, Tensor) else one for one in args))
            result = torch.zeros_like(shaped, device="cpu")
        else:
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
