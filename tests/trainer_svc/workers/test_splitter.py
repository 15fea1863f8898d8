"""A real learner, in which passes over many tokens run out of memory."""

import numpy as np
import pytest
import torch

from paceline.errors import PacelineError
from tests.support.groups import completion, group, micro_batches, uneven_groups
from tests.support.steps import distance, slot, start_ranks

BACKENDS = ["transformers", pytest.param("megatron", marks=pytest.mark.slow)]


def limit(ranks, tokens):
    """A backward pass fails once the last layer has its gradients. Returns the sizes that did."""
    model, failed = ranks._own.learner._model, []
    layers = model.decoder.layers if hasattr(model, "decoder") else model.model.layers

    def fail(tensor):
        if (size := tensor.numel() // tensor.shape[-1]) > tokens:
            failed.append(size)
            raise torch.OutOfMemoryError("CUDA out of memory")

    def watch(_, __, output):
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            hidden.register_hook(fail)
        else:
            fail(hidden)

    layers[0].register_forward_hook(watch)
    return failed


def two_steps(ranks):
    """In each, a small micro-batch is in the gradient before the large one comes."""
    found = []
    for seed in 0, 1:
        small, large = micro_batches(uneven_groups(seed)[:1]), micro_batches(uneven_groups(seed))
        large[0].start_logprobs = large[0].sampler_logprobs() + 0.1
        outputs = ranks.accumulate(small) + ranks.accumulate(large)
        ranks.step(60, 0)
        found.append(([np.stack([o.logprobs, o.losses]) for o in outputs], slot(ranks, "exp_avg")))
    return found


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_gradient_is_exact_though_a_backward_pass_failed_half_way(models, caplog, backend):
    roomy, tight = (
        start_ranks(models("qwen2"), {"backend": backend}, algorithm={"correction": "truncated"})
        for _ in range(2)
    )
    failed = limit(tight, 24)
    for found, expected in zip(two_steps(tight), two_steps(roomy), strict=True):
        torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-4)
        assert distance(found[1], expected[1]) < 1e-4
    assert 1 < len(failed) == caplog.text.count("ran out of memory")
    assert failed == sorted(set(failed), reverse=True)  # The second step made no such attempt.


def test_logprobs_are_split_too_and_a_sequence_that_cannot_fit_is_named(models):
    ranks, batches = (
        start_ranks(models(), {"backend": "transformers"}),
        micro_batches(uneven_groups()),
    )
    expected, failed = ranks.logprobs(batches), limit(ranks, 24)
    torch.testing.assert_close(ranks.logprobs(batches), expected, rtol=0, atol=1e-4)
    assert failed
    limit(ranks, 20)
    with pytest.raises(PacelineError, match=r"sequence of 23 tokens .* trainer\.recompute"):
        ranks.accumulate(batches)


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_gives_the_same_gradient(models, caplog):
    rng = np.random.default_rng(0)
    sampled = [completion(rng.integers(3, 64, 100), rng.random()) for _ in range(512)]
    batches = micro_batches([group([1, 5], sampled)], 1 << 16)
    roomy, tight = (start_ranks(models("qwen2"), {"backend": "transformers"}) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    roomy.accumulate(batches)
    needed = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + needed // 2
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        tight.accumulate(batches)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in caplog.text
    for ranks in roomy, tight:
        ranks.step(51_200, 0)
    assert distance(slot(tight, "exp_avg"), slot(roomy, "exp_avg")) < 1e-3
