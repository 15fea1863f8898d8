"""Captures decode steps as CUDA graphs, so that replaying one costs the host a single call."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

from paceline.models import patches
from paceline.models.head import decoder_of
from paceline.models.lora.decoding import adapted_projections

log = logging.getLogger(__name__)

Step = Callable[[], None]

_BATCH_SIZES = (8, 16, 32, 64)


def padded_batch_size(size: int) -> int:
    """Returns the batch size of the graph that runs this many sequences."""
    return next((n for n in _BATCH_SIZES if n >= size), -(-size // 64) * 64)


def can_capture(step: Step) -> bool:
    """Returns whether a step runs without waiting for the GPU, which a graph cannot do."""
    step()  # Libraries may wait as they start.
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits = [w for w in caught if "called a synchronizing CUDA operation" in str(w.message)]
    if waits:
        where = f"{waits[0].filename}:{waits[0].lineno}"
        log.warning("Decoding is slow, as no CUDA graph can hold the wait at %s", where)
    return not waits


class GraphCapturer:
    """Captures steps with the model's layers fused and compiled, into one memory pool."""

    def __init__(self, model: Any) -> None:
        self._fusions = patches.compiled_layers(model) | patches.merged_projections(model)
        self._fusions |= adapted_projections(model)
        self._fusions |= patches.compiled_ends(decoder_of(model))
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, step: Step) -> Step:
        """Runs `step` once, and returns its replay. It must leave its results in older tensors."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with patches.replaced(self._fusions), torch.cuda.stream(self._stream):
            step()
            # `torch.cuda.graph` would wait for every stream, and a refit's may be stuck.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay
