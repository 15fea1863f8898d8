"""Every patch to Megatron's inference engines, each with what would let it go.

All are for megatron-core 0.21.0.
"""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from megatron.core.inference.engines.dynamic import engine
from megatron.core.transformer import attention
from torch import Tensor

from paceline.kernels.attention import AttentionOptions
from paceline.kernels.paged_attention import PAGE_SIZE, Pages, paged_attention
from paceline.models.patches import Replacements, replaced
from paceline.torch_utils.devices import to_device

log = logging.getLogger(__name__)


def silence_progress() -> None:
    """Stops the reports on every refit and CUDA graph, until Megatron has a setting for that."""
    engine.logger.setLevel(logging.WARNING)
    engine.HAVE_TQDM = False


def replace_sampler(controller: Any, sample_kernel: Callable[..., None]) -> None:
    """Installs Paceline's sampler.

    It can go once Megatron's has greedy requests beside others, seeds on a CPU, and top-k ids.
    """
    controller._sampling = SimpleNamespace(sample_kernel=sample_kernel)


def compact_without_waiting(controller: Any) -> None:
    """Drops finished requests' rows from the logits in flight, and lets the host go on meanwhile.

    It can go once Megatron's own compaction does not wait for the forward pass.
    """

    def compact(survivors: Tensor) -> None:
        logits, rows = controller._all_logits_cuda, survivors.numpy()
        if not len(rows):
            controller._async_sched_forward.clear()
        elif len(holes := np.flatnonzero(rows != np.arange(len(rows)))):
            targets, sources = to_device(np.stack([holes, rows[holes]]), logits.device)
            logits[:, targets] = logits[:, sources]

    controller._compact_async_sched_forward = compact


def has_forward_in_flight(engine: Any) -> bool:
    return bool(engine.controller._async_sched_forward.is_valid)


@contextlib.contextmanager
def launching_nothing(engine: Any) -> Iterator[None]:
    """Makes a step sample from the forward pass in flight, and neither admit nor launch anything.

    It can go once Megatron's engine can be drained before a refit.
    """
    of_engine = {"_should_run_async_sched_overlap": False, "schedule_waiting_requests": None}
    of_controller = {"_dynamic_step_context_init": [None] * 3, "_run_async_sched_forward": None}
    with replaced(_returning(engine, of_engine) | _returning(engine.controller, of_controller)):
        yield


def _returning(owner: Any, results: dict[str, Any]) -> Replacements:
    return {(owner, name): lambda *_, result=result: result for name, result in results.items()}


def before_each_step(controller: Any, prepare: Callable[[], None]) -> None:
    """Calls `prepare` once a step's tokens are chosen, and outside of its CUDA graph.

    It can go once Megatron's support for images has rotary positions in three axes.
    """
    wrapper = controller.inference_wrapped_model
    run = wrapper.run_one_forward_step

    def prepare_and_run(inputs: dict[str, Any]) -> Tensor:
        prepare()
        return run(inputs)

    wrapper.run_one_forward_step = prepare_and_run


def pin_stage_input(model: Any, max_tokens: int) -> None:
    """Copies a later pipeline stage's input to the one address that its CUDA graphs read.

    It can go once Megatron's graphs copy that input themselves.
    """
    buffer = next(model.parameters()).new_zeros(max_tokens, 1, model.config.hidden_size)
    set_input = model.set_input_tensor
    model.set_input_tensor = lambda hidden: set_input(buffer[: len(hidden)].copy_(hidden))


def provide_paged_attention() -> int:
    """Passes our kernel off as FlashAttention 4 if there is none. Returns the KV block size.

    It can go once Megatron has paged attention without flash-attn.
    """
    has_flash = attention.HAVE_FA3 or importlib.util.find_spec("flash_attn")
    log.info("Paged attention: %s", "flash-attn" if has_flash else "Paceline's")
    if has_flash:
        return 256  # FlashAttention-2 takes no fewer.
    attention.HAVE_FA4, attention.flash_attn4_varlen_func = True, _as_flash_attention
    return PAGE_SIZE


def _as_flash_attention(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> tuple[Tensor, None]:
    batch = given["cu_seqlens_q"], given["seqused_k"], given["page_table"]
    pages = Pages(*batch, int(given["max_seqlen_q"]))
    return paged_attention(q, k, v, pages, AttentionOptions(given["softmax_scale"])), None
