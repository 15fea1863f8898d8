"""Translates a loaded model's tensors back into those of its files.

Transformers renames, fuses and splits tensors as it loads them. vLLM knows the files' names alone.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from paceline.models import hf, patches
from paceline.models.architecture import is_text_part
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights


class FileNaming:
    """Follows each name in the files through Transformers' own conversions, to reverse them."""

    def __init__(self, spec: ModelSpec, file_names: Iterable[str]) -> None:
        self.model = hf.empty_model(spec, torch.device("meta"))
        state = self.model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in hf.named_weights(self.model)}
        self._tied_to = {name: first_names[id(tensor)] for name, tensor in state.items()}
        conversions = get_model_conversion_mapping(self.model)
        self._renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
        self._converters = [one for one in conversions if isinstance(one, WeightConverter)]

        self.sources: dict[str, tuple[str, ...]] = {}
        """For each name in the files, the model's tensors that it is made of. There are none for
        a part that the model does not load, such as a vision tower."""
        self.renamed: dict[str, list[str]] = defaultdict(list)
        """The names in the files of each tensor that is stored as it is loaded."""
        self.converted: dict[str, tuple[Any, tuple[str, ...]]] = {}
        """For each other tensor, its converter, and all the tensors that this makes at once."""
        self.converted_from: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
        """The names in the files that those are made from, by the converter's patterns."""
        self._before_renaming: dict[str, str] = {}
        for file_name in sorted(file_names, key=dot_natural_key):
            self._follow(file_name, state)

    @classmethod
    def usual(cls, spec: ModelSpec) -> Self:
        """Returns the naming under which this architecture is published. It needs no files."""
        model = hf.empty_model(spec, torch.device("meta"))
        # Transformers would add no prefix back, but every published CLIP or SigLIP tower has this.
        model._weight_conversions = [
            one
            for one in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(one, PrefixChange) or one.prefix_to_remove == "vision_model"
        ]
        names = revert_weight_conversion(model, dict(hf.named_weights(model)))
        if is_text_part(spec):
            return cls(spec, (name.replace("model.", "model.language_model.", 1) for name in names))
        return cls(spec, names)

    def translate(self, weights: Weights) -> Weights:
        """Yields the files' tensors. It holds only those that wait to be fused with others."""
        waiting: dict[str, Tensor] = {}
        for name, tensor in weights:
            if name not in self.converted:
                yield from ((file_name, tensor) for file_name in self.renamed.get(name, [name]))
                continue
            converter, parts = self.converted[name]
            # The sender may reuse the memory of a tensor that has been handed on.
            waiting[name] = tensor.clone() if len(parts) > 1 else tensor
            if all(part in waiting for part in parts):
                whole = {part: waiting.pop(part) for part in parts}
                pieces = patches.revert_one_conversion(self.model, converter, whole)
                for reverted, piece in pieces.items():
                    yield self._before_renaming.get(reverted, reverted), piece

    def _follow(self, file_name: str, state: dict[str, Tensor]) -> None:
        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(
            file_name, self._renamings, self._converters, prefix, state
        )
        if name not in state and file_name in state:
            name, pattern = file_name, None
        if name not in state:
            self.sources[file_name] = ()
        elif pattern is None:
            self.sources[file_name] = (self._tied_to[name],)
            self.renamed[self._tied_to[name]].append(file_name)
        else:
            converter = next(one for one in self._converters if pattern in one.source_patterns)
            targets = converter.target_patterns
            parts = tuple(name.replace(targets[0], target) for target in targets)
            self.sources[file_name] = parts
            self.converted |= dict.fromkeys(parts, (converter, parts))
            self.converted_from[parts].setdefault(pattern, []).append(file_name)
            renamed = rename_source_key(file_name, self._renamings, [])[0]
            if rename_source_key(renamed, [], self._converters)[0] != name:
                renamed = f"{prefix}.{renamed}"  # The files are those of the model without a head.
            self._before_renaming[renamed] = file_name
