"""Attention for one decode step. Without a GPU, Triton's interpreter runs the kernel."""

import pytest
import torch

from paceline.kernels.attention import AttentionOptions, attend_one
from paceline.kernels.decode_attention import DecodeAttention
from tests.support.models import DEVICE

PAGE, LENGTHS = 32, [1, 32, 0, 33, 70]
PLAIN = AttentionOptions(scale=0.2)
WINDOW = PLAIN._replace(window=20)
EVERYTHING = WINDOW._replace(soft_cap=1.5, sinks=torch.linspace(-2, 3, 36, device=DEVICE))


def batch(options):
    """Returns a step's attention and inputs, and plain attention's output for each live row."""
    torch.manual_seed(0)
    with DEVICE:  # Eighteen heads to a KV head, and head sizes that are no powers of two.
        q, table = torch.randn(5, 36, 24), 1 + torch.randperm(15).view(5, 3)
        k, v = torch.randn(5, 80, 2, 24), torch.randn(5, 80, 2, 12)
        pages = [torch.full([16, PAGE, 2, size], torch.nan) for size in (24, 12)]
        attention, expected = DecodeAttention(PAGE, table, torch.tensor(LENGTHS)), {}
    for row, length in enumerate(LENGTHS):
        for position in range(length - 1):
            for cache, new in zip(pages, (k, v), strict=True):
                cache[table[row, position // PAGE], position % PAGE] = new[row, position]
        if length:
            expected[row] = attend_one(q[row, None], k[row, :length], v[row, :length], options)[0]
    last = range(5), [length - 1 for length in LENGTHS]
    return attention, (q, k[last], v[last], pages), expected


def error(out, expected):
    return float(torch.stack([out[row] - plain for row, plain in expected.items()]).abs().max())


@pytest.mark.parametrize("options", [PLAIN, WINDOW, EVERYTHING])
def test_the_reference_matches_plain_attention(options):
    attention, inputs, expected = batch(options)
    assert error(attention.in_torch(*inputs, options), expected) < 1e-5


def kernel_errors():
    from paceline.kernels import decode_attention_triton as kernel

    errors, half_a_page = [], PAGE // 2 * 32 * 4
    cases = (PLAIN, 1, 1 << 15), (PLAIN, 4, half_a_page), (WINDOW, 2, 1 << 15), (EVERYTHING, 4, 1)
    for options, kernel._MAX_SPLITS, kernel._BLOCK_BYTES in cases:
        kernel._MOST_SUMS = 1 if options is EVERYTHING else 1 << 13
        (attention, inputs, expected), (_, same, _) = batch(options), batch(options)
        out = kernel.attend(*inputs, attention.block_tables, attention.lengths, options)
        attention.in_torch(*same, options)
        for found, stored in zip(inputs[3], same[3], strict=True):
            assert torch.equal(found[1:].nan_to_num(), stored[1:].nan_to_num())
        errors.append(error(out, expected))
    return errors


@pytest.mark.slow
def test_the_kernel_stores_and_attends_as_the_reference_does(project):
    env = {"TRITON_INTERPRET": str(int(DEVICE.type == "cpu"))}  # It is read at import.
    assert project.call(kernel_errors, env=env, cold=True) == pytest.approx([0] * 4, abs=1e-5)
