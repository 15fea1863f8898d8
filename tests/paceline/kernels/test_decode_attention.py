"""Attention for one decode step. Without a GPU, Triton's interpreter runs the kernel."""

import pytest
import torch

from paceline.kernels.decode_attention import DecodeAttention
from paceline.kernels.varlen_attention import attend_one
from tests.support.models import DEVICE

PAGE, LENGTHS, SCALE = 16, [1, 16, 0, 17, 70], 0.2


def batch(window):
    """Returns a step's inputs, and plain attention's output for each live row."""
    torch.manual_seed(0)
    with DEVICE:  # Six heads to a KV head, and a head size that is no power of two.
        q, table = torch.randn(5, 12, 24), 1 + torch.randperm(25).view(5, 5)
        keys_values, cache = (
            torch.randn(2, 5, 80, 2, 24),
            torch.full([1, 2, 26, PAGE, 2, 24], torch.nan),
        )
        attention, expected = DecodeAttention(cache, table, torch.tensor(LENGTHS)), {}
    for row, length in enumerate(LENGTHS):
        for position in range(length - 1):
            cache[0, :, table[row, position // PAGE], position % PAGE] = keys_values[
                :, row, position
            ]
        if length:
            expected[row] = attend_one(q[row, None], *keys_values[:, row, :length], SCALE, window)[
                0
            ]
    return attention, (q, *keys_values[:, range(5), [n - 1 for n in LENGTHS]]), expected


def error(out, expected):
    return float(
        torch.stack([(out[row] - plain).abs().max() for row, plain in expected.items()]).max()
    )


@pytest.mark.parametrize("window", [None, 20])
def test_the_reference_matches_plain_attention(window):
    attention, qkv, expected = batch(window)
    assert error(attention.in_torch(0, *qkv, SCALE, window), expected) < 1e-5


def kernel_errors():
    from paceline.kernels import decode_attention_triton as kernel

    errors = []
    for window, kernel._MAX_SPLITS in (None, 1), (None, 4), (20, 2):
        (found, qkv, expected), (reference, *_) = batch(window), batch(window)
        out = kernel.attend(*qkv, found.cache[0], found.block_tables, found.lengths, SCALE, window)
        reference.in_torch(0, *qkv, SCALE, window)
        assert torch.equal(*(one.cache[:, :, 1:].nan_to_num() for one in (found, reference)))
        errors.append(error(out, expected))
    return errors


@pytest.mark.slow
def test_the_kernel_stores_and_attends_as_the_reference_does(project):
    env = {"TRITON_INTERPRET": str(int(DEVICE.type == "cpu"))}  # It is read at import.
    assert project.call(kernel_errors, env=env, cold=True) == pytest.approx([0] * 3, abs=1e-5)
