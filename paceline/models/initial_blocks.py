"""Reads one rank's share of the initial model, so that no rank holds all of it in host memory.

`from_pretrained` would copy each tensor that it stacks, casts or dequantises, and keep the copy.
"""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate, MergeModulelist

from paceline.errors import PacelineError
from paceline.models import hf
from paceline.models.architecture import BUILDING
from paceline.models.blocks import Block
from paceline.models.loading import InitialWeights
from paceline.models.lora.layout import is_adapter
from paceline.models.naming import FileNaming
from paceline.models.spec import ModelSpec


class InitialBlocks:
    """Fills blocks of a loaded model's tensors. It converts one tensor, or expert, at a time."""

    def __init__(self, spec: ModelSpec) -> None:
        initial = InitialWeights(spec)
        self._folder, self._naming = spec.folder, FileNaming(spec, initial.names)
        self._read = functools.lru_cache(1)(initial.read)  # Blocks of one tensor come in a row.

    def __contains__(self, name: str) -> bool:
        return name in self._naming.renamed or name in self._naming.converted

    @torch.no_grad()
    def fill(self, block: Block) -> None:
        if block.name not in self._naming.converted:
            whole = self._read(self._naming.renamed.get(block.name, [block.name])[-1])
            block.values.copy_(self._checked(block.name, whole, block.shape)[block.where])
            return
        converter, parts = self._naming.converted[block.name]
        files = self._naming.converted_from[parts]
        if not _stacks_rows(converter) or {len(one) for one in files.values()} != {block.shape[0]}:
            whole = self._convert(block.name, files)
            block.values.copy_(self._checked(block.name, whole, block.shape)[block.where])
            return
        for index, row in enumerate(block.values, block.start[0]):
            expert = self._convert(block.name, {key: [one[index]] for key, one in files.items()})
            row.copy_(self._checked(block.name, expert[0], block.shape[1:])[block.where[1:]])

    def _convert(self, name: str, files: dict[str, list[str]]) -> Tensor:
        converter, parts = self._naming.converted[name]
        converter, model = copy.deepcopy(converter), self._naming.model
        for pattern, file_names in files.items():
            for file_name in file_names:
                converter.add_tensor(parts[0], file_name, pattern, self._read(file_name))
        try:
            return converter.convert(parts[0], model=model, config=model.config)[name]
        except (RuntimeError, ValueError):  # The parts do not fit together.
            return torch.empty(1)

    def _checked(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape != shape:
            raise PacelineError(f"the weights in {self._folder} lack {name} in the config's shape")
        return tensor


class InitialTensors:
    """Reads whole tensors of the initial model, as a learner holds them. Any thread may read."""

    def __init__(self, spec: ModelSpec) -> None:
        self._model, self._blocks = unloaded_model(spec, torch.device("cpu")), InitialBlocks(spec)
        self.likes = dict(hf.named_weights(self._model))
        """Each tensor's name, and a tensor of its shape and dtype."""

    def read(self, name: str) -> Tensor:
        like = self.likes[name]
        if _is_computed(self._model, self._blocks, name, like):
            return like
        self._blocks.fill(block := Block.whole(name, torch.empty_like(like, device="cpu")))
        return block.values


def _is_computed(model: Any, initial: InitialBlocks, name: str, tensor: Tensor) -> bool:
    """Returns whether this is a buffer that the files lack, and that the model can do without."""
    optional = "|".join(model._keys_to_ignore_on_load_missing or ["^$"])
    is_buffer = not isinstance(tensor, nn.Parameter)
    return is_buffer and name not in initial and bool(re.search(optional, name))


def _stacks_rows(converter: Any) -> bool:
    """Returns whether each row of the result comes from tensors of its own, as an expert does."""
    first, *rest = converter.operations
    joins_within_rows = all(type(one) is Concatenate and one.dim == 1 for one in rest)
    return type(first) is MergeModulelist and first.dim == 0 and joins_within_rows


def load_in_blocks(
    spec: ModelSpec,
    device: torch.device,
    wrap: Callable[[Any], nn.Module],
    locate: Callable[[str, Tensor], Block],
) -> Any:
    """Does what `hf.load_model` does, but reads only this rank's blocks, straight to the device.

    `wrap` gets the model while it has no memory, may shard it, and gives the module to return.
    """
    model = unloaded_model(spec, device)
    root, initial = wrap(model), InitialBlocks(spec)
    root._apply(lambda one: torch.empty_like(one, device=device) if one.is_meta else one)
    with BUILDING:
        model.tie_weights()
    for name, tensor in hf.named_weights(model):
        if not is_adapter(name) and not _is_computed(model, initial, name, tensor):
            initial.fill(locate(name, tensor))
    return root


def unloaded_model(spec: ModelSpec, device: torch.device) -> Any:
    """Returns a model whose parameters are on the meta device, and whose buffers are computed."""
    model = hf.empty_model(spec, torch.device("meta")).requires_grad_()
    hf.prepare_for_training(model, spec)
    for name, tensor in hf.named_weights(model):
        if hf.stays_in_float32(model, name, spec.dtype):
            tensor.data = tensor.data.float()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device))
        module._is_hf_initialized = not list(module.buffers())  # Its parent may compute a buffer.
    with BUILDING:
        model.initialize_weights()
    return model
