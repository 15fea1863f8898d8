"""Paged attention. Without a GPU, Triton's interpreter runs the kernel."""

import pytest
import torch

from paceline.kernels.attention import AttentionOptions
from tests.support.models import DEVICE
from tests.support.rig import PROMPT, Rig

pytestmark = pytest.mark.slow

PAGE = 16
BATCHES = {"decode": ([1, 1, 1, 0], [1, 40, 16, 0]), "mixed": ([20, 1, 3, 0], [20, 33, 48, 0])}


def errors():
    from paceline.kernels import paged_attention

    torch.manual_seed(0)
    found = {}
    for name, (counts, lengths) in BATCHES.items():
        with DEVICE:  # Six heads to a KV head, and a head size that is no power of two.
            q, (k, v) = torch.randn(sum(counts) + 2, 12, 24), torch.randn(2, 12, PAGE, 2, 24)
            offsets, table = torch.tensor([0, *counts]).cumsum(0), torch.randperm(12).view(4, 3)
            k[table[0, 2]] = v[table[0, 2]] = torch.nan  # A page that is not in use holds anything.
            sinks, lengths = torch.randn(12), torch.tensor(lengths).int()
        pages = paged_attention.Pages(offsets.int(), lengths, table.int(), max(counts))
        for options in AttentionOptions(0.2), AttentionOptions(0.2, window=9, sinks=sinks):
            batch = q, k, v, pages, options
            difference = paged_attention.in_triton(*batch) - paged_attention.in_torch(*batch)
            found[name, options.window] = float(difference.abs().max())
    return found


def test_the_kernel_matches_plain_attention(project):
    env = {"TRITON_INTERPRET": str(int(DEVICE.type == "cpu"))}  # Is read at import.
    found = project.call(errors, env=env, cold=True)
    assert len(found) == 4 and all(error < 1e-5 for error in found.values())


def test_a_cache_too_small_for_the_batch_only_slows_megatron_down(models):
    room = 1100 * 2048 / 2**30  # Tokens, where 16 sequences grow to 140 each.
    rig = Rig(models("qwen3"), "qwen3", "megatron", kv_cache_gib=room)
    rig.swap(0)
    futures = [rig.submit(PROMPT[n : n + 60], seeds=[n, 99], length=80)[1] for n in range(8)]
    for sample in (sample for future in futures for sample in future.result(200)):
        assert len(sample.tokens) == 80 and rig.agrees(rig.gaps(sample, 0))
    assert rig.engine._engine.evicted_request_count
