"""Patches to Megatron's inference engines."""

import importlib.util
import logging
from typing import Any

from megatron.core.transformer import attention
from torch import Tensor

from paceline.kernels.paged_attention import in_torch, in_triton

log = logging.getLogger(__name__)


def provide_attention() -> int:
    """Returns the tokens that a page should hold."""
    has_flash = attention.HAVE_FA3 or importlib.util.find_spec("flash_attn")
    log.info("Paged attention: %s", "flash-attn" if has_flash else "Paceline's")
    if has_flash:
        return 256  # FlashAttention-2 takes no fewer.
    attention.HAVE_FA4, attention.flash_attn4_varlen_func = True, _as_flash_attention
    return 64


def _as_flash_attention(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> tuple[Tensor, None]:
    batch = given["cu_seqlens_q"], given["seqused_k"], given["page_table"], given["softmax_scale"]
    if q.is_cuda:
        return in_triton(q, k, v, *batch, int(given["max_seqlen_q"])), None
    return in_torch(q, k, v, *batch), None
