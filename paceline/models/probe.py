"""Decides how a model runs, by comparing each way with the model's own eager forward pass.

The probe uses a miniature, in float32 on the CPU. So it needs no weights, takes little time at any
size, and tells a wrong result from rounding.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor

from paceline.errors import first_line
from paceline.kernels.varlen_attention import AttentionMetadata
from paceline.models import miniature, padded, patches
from paceline.models.architecture import Architecture, build_model, model_class, model_config
from paceline.models.head import logits_of
from paceline.models.packed.cache import (
    CacheLayout,
    DecodeBatch,
    ModelCache,
    PrefillBatch,
    Span,
    cache_latents,
)
from paceline.models.packed.forward import hidden_states, pack, route_recurrent_layers
from paceline.torch_utils.devices import one_cpu_thread

_CPU = torch.device("cpu")
_TOLERANCE = 1e-3
_LENGTHS = 19, miniature.THRESHOLD - 1, miniature.THRESHOLD + 1
"""One sequence is far past the threshold, one stays within it, and one crosses it in decoding."""
_SHARED = 4
"""The first and the last sequence begin with this many equal tokens."""


@dataclass(frozen=True)
class ModelPath:
    """How the Transformers learner and the embedded engine run a model."""

    failure: str | None = None
    """Why the model cannot run packed and paged. The fields below matter only then."""
    pads: bool = False
    """Whether padding changes nothing. If it does, only sequences of one length share a batch."""
    uses_cache: bool = True
    chunks_logits: bool = True
    """Whether the head can run apart from the decoder, a chunk of tokens at a time."""

    @property
    def is_packed(self) -> bool:
        return not self.failure

    def __str__(self) -> str:
        if self.is_packed:
            return "the fast path: packed batches and a paged cache"
        kind = "padded batches" if self.pads else "batches of equal lengths"
        return f"the slow path, in {kind}, as {self.failure}"


class Probed(Architecture, Protocol):
    @property
    def max_length(self) -> int: ...


_PATHS: dict[tuple[Any, str, int], ModelPath] = {}


def probe(spec: Probed) -> ModelPath:
    """Returns the fastest path that computes what the model itself does."""
    key = model_class(spec), spec.config.to_json_string(), spec.max_length
    if key not in _PATHS:
        with torch.no_grad(), torch.random.fork_rng([]), _quietly(), one_cpu_thread():
            _PATHS[key] = _probe(spec)
    return _PATHS[key]


def _probe(spec: Probed) -> ModelPath:
    for narrows in True, False:  # Some architectures tie other sizes to their width.
        try:
            config = miniature.shrunken(model_config(spec), spec.max_length, narrows)
            trial = _Trial(spec, config, seed=0)
            break
        except Exception as error:
            failure = f"a miniature of it cannot be probed ({first_line(error)})"
    else:
        return ModelPath(failure, chunks_logits=False)
    # Rounding may tip a token to another expert, but hardly with two sets of weights.
    if not trial.packing_problem() or not (problem := _Trial(spec, config, 1).packing_problem()):
        return ModelPath()
    trial = _Trial(spec, config, seed=0)  # Packing has changed the first one's model.
    uses_cache = trial.passes(functools.partial(trial.decoded, [[0], [1], [2]], True))
    pads = trial.passes(trial.right_padded)
    pads = pads and trial.passes(functools.partial(trial.decoded, [[0, 1, 2]], uses_cache))
    return ModelPath(problem, pads, uses_cache, trial.passes(trial.with_head_apart))


class _Trial:
    """Runs three sequences in several ways. Each returns the logits of their last tokens."""

    def __init__(self, spec: Architecture, config: Any, seed: int) -> None:
        model = build_model(spec, copy.deepcopy(config), _CPU, torch.float32, "eager")
        self._model, rng = model, torch.Generator().manual_seed(seed)
        miniature.randomize(model, rng)
        route_recurrent_layers(model)
        self._tokens = list(torch.randint(3, 30, [sum(_LENGTHS)], generator=rng).split(_LENGTHS))
        self._tokens[2][:_SHARED] = self._tokens[0][:_SHARED]
        self._expected = [model(row[None], use_cache=False).logits[0] for row in self._tokens]

    def packing_problem(self) -> str | None:
        pack(self._model)
        return (
            self._problem(self._alone, "its layers do more than packed attention does")
            or self._problem(self._together, "one sequence leaks into the next when packed")
            or self._problem(self._paged, "it decodes wrongly from a paged cache")
        )

    def _problem(self, run: Callable[[], list[Tensor]], if_wrong: str) -> str | None:
        try:
            pairs = zip(run(), self._expected, strict=True)
            errors = [(a - b[-len(a) :]).abs().max() / b.std() for a, b in pairs]
        except Exception as error:
            return f"it fails on a packed batch ({first_line(error)})"
        return None if all(error < _TOLERANCE for error in errors) else if_wrong

    def passes(self, run: Callable[[], list[Tensor]]) -> bool:
        return not self._problem(run, "wrong")

    def _alone(self) -> list[Tensor]:
        return [self._packed(row, [np.arange(len(row))])[0] for row in self._tokens]

    def _together(self) -> list[Tensor]:
        first, second, third = self._tokens
        flat = torch.cat([first, second, third[_SHARED:]])
        paths = np.split(np.arange(len(flat)), np.cumsum(_LENGTHS[:2]))
        return self._packed(flat, [*paths[:2], np.append(paths[0][:_SHARED], paths[2])])

    def _paged(self) -> list[Tensor]:
        """Prefills in two chunks, and decodes the last two tokens as a CUDA graph would."""
        model, tables = self._model, torch.arange(1, 16).view(5, 3).T
        cache_latents(model)
        cache, lengths = ModelCache(CacheLayout(model), 16, 4, 3, _CPU), torch.tensor(_LENGTHS)
        for starts, stops in itertools.pairwise([[0] * 3, [3] * 3, (lengths - 2).tolist()]):
            spans = list(map(Span, tables.tolist(), range(3), starts, stops))
            tokens = torch.cat([self._tokens[s.slot][s.start : s.stop] for s in spans])
            prefill = PrefillBatch(cache, spans)
            hidden_states(model, tokens, prefill.metadata.positions, prefill)
        steps = []
        with patches.replaced(patches.merged_projections(model)):
            for index in -2, -1:
                tokens, positions = (
                    torch.stack([row[index] for row in self._tokens]),
                    lengths + index,
                )
                decode = DecodeBatch(cache, torch.arange(3), tables, positions + 1)
                steps.append(logits_of(model, hidden_states(model, tokens, positions, decode)))
        return list(torch.stack(steps, 1))

    def right_padded(self) -> list[Tensor]:
        logits = padded.forward(self._model, self._tokens, with_head=True)
        return [row[:length] for row, length in zip(logits, _LENGTHS, strict=True)]

    def with_head_apart(self) -> list[Tensor]:
        hidden = (padded.forward(self._model, [row], with_head=False)[0] for row in self._tokens)
        return [logits_of(self._model, rows[-2:]) for rows in hidden]

    def decoded(self, batches: list[list[int]], uses_cache: bool) -> list[Tensor]:
        """Decodes the batches by turns, which a model that keeps its own state gets wrong."""
        rows = [[self._tokens[index].tolist() for index in batch] for batch in batches]
        decoders = [
            padded.PaddedDecoder(self._model, [t[:-1] for t in r], uses_cache) for r in rows
        ]
        for decoder, own in zip(decoders, rows, strict=True):
            decoder.next_logits()
            decoder.append([tokens[-1] for tokens in own])
        return list(torch.cat([decoder.next_logits() for decoder in decoders])[:, None])

    def _packed(self, tokens: Tensor, paths: list[np.ndarray]) -> list[Tensor]:
        batch = AttentionMetadata.of(paths, _CPU)
        logits = logits_of(self._model, hidden_states(self._model, tokens, batch.positions, batch))
        return [logits[path] for path in paths]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides Transformers' warnings, which would be about the miniature and not the user's model."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
