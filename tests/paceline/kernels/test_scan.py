"""The recurrence of Mamba-2 and Gated DeltaNet, against a loop over tokens."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from paceline.kernels import scan, scan_step, state_passing
from paceline.kernels.scan import ScanInputs
from paceline.kernels.varlen_attention import AttentionMetadata
from tests.support.models import DEVICE

LENGTHS, SHAPE = [3, 130, 1, 64, 65], (2, 6, 40)


def random_inputs(tokens, has_beta, shape=SHAPE):
    torch.manual_seed(0)
    with DEVICE:
        q, k = F.normalize(torch.randn(2, tokens, *shape[:2]), dim=-1)
        v, log_decay, beta = torch.randn(tokens, *shape[::2]), *torch.rand(2, tokens, shape[0])
    inputs = ScanInputs(q, k, v, -log_decay / 10, beta if has_beta else None)
    return ScanInputs(*(tensor.clone().requires_grad_() for tensor in inputs.tensors))


def token_by_token(inputs, lengths, states):
    tokens, outs, last = zip(*inputs.tensors, strict=True), [], []
    for length, state in zip(lengths, states, strict=True):
        for _ in range(length):
            q, k, v, log_decay, *beta = next(tokens)
            state = state * log_decay.exp()[:, None, None]
            if beta:
                v = beta[0][:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
            state = state + torch.einsum("hk,hv->hkv", k, v)
            outs.append(torch.einsum("hk,hkv->hv", q, state))
        last.append(state)
    return torch.stack(outs), torch.stack(last)


def relative_errors(inputs, exact):
    """Of the outputs, the last states and every gradient, against the loop over `exact`."""
    states, results = torch.randn(len(LENGTHS), *exact.state_shape, device=DEVICE) / 8, []
    for run, given in (scan.scan, inputs), (token_by_token, exact):
        out, last = run(given, LENGTHS, states.requires_grad_())
        loss = out.float().square().sum() + last.square().mean(2).sum()
        results.append([out, last, *torch.autograd.grad(loss, [*given.tensors, states])])
    return [((a - b).norm() / b.norm()).item() for a, b in zip(*results, strict=True)]


@pytest.mark.parametrize("has_beta", [False, True])
def test_outputs_states_and_gradients_match_the_loop(has_beta):
    inputs = random_inputs(sum(LENGTHS), has_beta)
    assert np.max(relative_errors(inputs, inputs)) < 1e-5


PATHS = [
    np.r_[0:70],
    np.r_[0:9, 70:75],
    np.r_[0:9, 70:72, 75:80],
    np.r_[0:70, 80:81],
    np.r_[81:85],
    np.r_[81:83, 85:215],
]


def tree_errors(has_beta):
    """Of the outputs and every gradient, against the loop over each sequence alone."""
    inputs, index = random_inputs(215, has_beta), torch.tensor(np.concatenate(PATHS), device=DEVICE)
    found = AttentionMetadata.of(PATHS, DEVICE).scan(inputs)[index]
    apart = ScanInputs(*(t[index] for t in inputs.tensors))
    zeros = torch.zeros(len(PATHS), *SHAPE, device=DEVICE)
    expected = token_by_token(apart, list(map(len, PATHS)), zeros)[0]
    gradients = (
        torch.autograd.grad(out.square().sum(), inputs.tensors) for out in (found, expected)
    )
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(*gradients, strict=True)]
    return [(found - expected).abs().max().item(), *errors]


@pytest.mark.parametrize("has_beta", [False, True])
def test_a_prefix_tree_scans_each_sequence_as_if_it_were_alone(has_beta):
    assert np.max(tree_errors(has_beta)) < 1e-5


def test_a_prefix_tree_is_one_set_of_chunks_that_holds_each_token_once(monkeypatch):
    """A GPU would wait for the host if each depth launched all the kernels again."""
    seen, run = [], scan._scan
    monkeypatch.setattr(scan, "_scan", lambda *given: seen.append(given[1]) or run(*given))
    AttentionMetadata.of(PATHS, DEVICE).scan(random_inputs(215, True))
    [(tokens, _, levels)] = seen
    assert sorted(tokens[tokens >= 0].tolist()) == list(range(215)) and len(levels) == 3


def test_a_decay_that_underflows_gives_finite_gradients():
    inputs = random_inputs(100, True)
    out, _ = scan.scan(inputs._replace(log_decay=inputs.log_decay * 1e4), [100])
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), inputs.tensors))


@torch.no_grad()
def step_error(step, has_beta):
    inputs, slots = random_inputs(3, has_beta), torch.tensor([3, 0, 2], device=DEVICE)
    states = torch.randn(5, *SHAPE, device=DEVICE)
    expected_states = states.clone()
    expected, expected_states[slots] = token_by_token(inputs, [1] * 3, states[slots])
    out = step(inputs, states, slots)
    return float((out - expected).abs().max().maximum((states - expected_states).abs().max()))


@pytest.mark.parametrize("has_beta", [False, True])
def test_a_step_changes_the_states_of_its_slots_alone(has_beta):
    assert step_error(scan_step.in_torch, has_beta) < 1e-5


def kernel_errors():
    from paceline.kernels.scan_step_triton import step

    return [step_error(step, has_beta) for has_beta in (False, True)]


@pytest.mark.slow
def test_the_step_kernel_matches_the_loop(project):
    env = {"TRITON_INTERPRET": str(int(DEVICE.type == "cpu"))}  # It is read at import.
    assert project.call(kernel_errors, env=env, cold=True) == pytest.approx([0, 0], abs=1e-5)


def state_passing_errors():
    from paceline.kernels.state_passing_triton import in_triton

    errors, state_passing.in_torch = [], in_triton
    for has_beta in False, True:
        inputs = random_inputs(sum(LENGTHS), has_beta)
        errors += relative_errors(inputs, inputs) + tree_errors(has_beta)
    return errors


@pytest.mark.slow
def test_the_state_passing_kernel_matches_the_loop(project):
    env = {"TRITON_INTERPRET": str(int(DEVICE.type == "cpu"))}
    assert np.max(project.call(state_passing_errors, env=env, cold=True)) < 1e-5


@pytest.mark.parametrize("has_beta", [False, True])
def test_bfloat16_stays_near_the_loop_at_a_real_head_size(has_beta):
    exact = random_inputs(sum(LENGTHS), has_beta, (4, 128, 128))
    rounded = exact._replace(q=exact.q.bfloat16(), k=exact.k.bfloat16(), v=exact.v.bfloat16())
    assert np.max(relative_errors(rounded, exact)) < 0.02
