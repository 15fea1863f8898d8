"""Every patch to Megatron's inference engines, each with what would let it go.

All are for megatron-core 0.21.0.
"""

import importlib.util
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from megatron.core.inference.engines.dynamic import engine
from megatron.core.transformer import attention
from torch import Tensor

from paceline.kernels.attention import AttentionOptions
from paceline.kernels.paged_attention import PAGE_SIZE, Pages, paged_attention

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
