"""Transformers' eager forward pass on made-up weights, in little memory whatever the model's size.

The rows of a matrix are overlapping windows on one short random vector. So the whole model is there
at once, and only the matrix that is being multiplied is ever laid out in full.
"""

import math
import zlib
from typing import Any

import torch
from torch import Tensor

from paceline.models import hf
from paceline.models.architecture import build_model, model_config
from paceline.models.lora.layers import add_adapters
from paceline.models.lora.layout import AdapterLayout, B
from paceline.models.moe import Routers
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights

_ROW_STEP = 2  # With 1, a square matrix would equal its transpose.
_GAIN = 0.7
_STARTS = 1 << 20


class Reference:
    """A model whose weights come in numbered versions, which are alike on every rank."""

    def __init__(
        self, spec: ModelSpec, device: torch.device, adapters: AdapterLayout | None = None
    ) -> None:
        config, meta = model_config(spec), torch.device("meta")
        for key in {"chunk_size", "mamba_chunk_size"} & vars(
            text := config.get_text_config()
        ).keys():
            setattr(text, key, 8)  # Mamba-2's plain scan takes GiBs at its usual size.
        self._device, self._model = device, build_model(spec, config, meta, spec.dtype, "eager")
        self._model.set_experts_implementation("eager")  # It takes one expert's matrix at a time.
        self._initial = _initialise_small_tensors(self._model, device)
        self._factors = add_adapters(self._model, adapters) if adapters else {}
        self._scale = adapters.scale if adapters else 1
        sizes = [one.numel() for one in self._initial.values()]
        longest = max(sizes + [_span(one.shape) for one in self._model.parameters()])
        generator = torch.Generator().manual_seed(0)  # A GPU's numbers depend on its kind.
        self._noise = torch.randn(longest + _STARTS, generator=generator, device="cpu").to(device)
        self.routers = Routers(self._model)

    def weights(self, version: int) -> Weights:
        """Yields each tensor in full. Every one differs from that of the version before."""
        for name, tensor in hf.named_weights(self._model):
            if name not in self._factors:
                yield name, self._made_up(name, tensor, version, 0).contiguous()

    def adapters(self, version: int) -> Weights:
        """Yields adapters that, once scaled, weigh about as much as the weights that they adapt."""
        for name, tensor in self._factors.items():
            factor = self._made_up(name, tensor, version, 0).contiguous()
            yield name, factor / self._scale if name.endswith(B) else factor

    @torch.no_grad()
    def logprobs(self, version: int, tokens: Tensor, last: int, error: float = 0) -> Tensor:
        """Returns [sequences, last, vocabulary], with a relative `error` in each weight."""
        for name, tensor in list(hf.named_weights(self._model)):
            _replace(tensor, self._made_up(name, tensor, version, error))
        logits = self._model(input_ids=tokens.to(self._device), use_cache=False).logits
        return logits[:, -last:].float().log_softmax(-1).cpu()

    def _made_up(self, name: str, like: Tensor, version: int, error: float) -> Tensor:
        if name in self._initial:
            initial = self._initial[name].to(self._device, copy=True)
            if not initial.is_floating_point():
                return initial
            # Norms and decay rates stay near their usual values. The offset is never near zero.
            noise = self._normal(name, like.numel()).view_as(initial)
            return (initial + 0.05 * (noise + noise.sign()) * (-1) ** version).to(like.dtype)
        (*outer, columns), size = like.shape, _span(like.shape)
        values = _GAIN * columns**-0.5 * self._normal(f"{name} {version}", size)
        values *= 1 + error * self._normal(name, size)
        steps = [_ROW_STEP * math.prod(outer[axis + 1 :]) for axis in range(len(outer))]
        return values.to(like.dtype).as_strided(like.shape, [*steps, 1])

    def _normal(self, key: str, size: int) -> Tensor:
        return self._noise[zlib.crc32(key.encode()) % _STARTS :][:size]


def _span(shape: torch.Size) -> int:
    """Returns the length of the vector that a tensor's rows are windows on."""
    return _ROW_STEP * math.prod(shape[:-1]) + math.prod(shape[-1:])


def _replace(tensor: Tensor, new: Tensor) -> None:
    """Changes a tensor's data and device in place, so that tied weights stay tied."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    torch.utils.swap_tensors(tensor, torch.nn.Parameter(new, False) if is_parameter else new)


def _initialise_small_tensors(model: Any, device: torch.device) -> dict[str, Tensor]:
    """Gives a model on the meta device its buffers and vectors, and returns the saved ones."""
    small = [*model.buffers(), *(one for one in model.parameters() if one.ndim < 2)]
    for tensor in small:
        _replace(tensor, torch.zeros_like(tensor, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model.initialize_weights()
    initial = {name: one.data for name, one in hf.named_weights(model) if not one.is_meta}
    for tensor in small:
        tensor.data = tensor.data.to(device)
    return initial
