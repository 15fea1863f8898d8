"""The contract of `Engine`, as `EngineRunner` drives it."""

import concurrent.futures

import pytest
import torch

from paceline.errors import PacelineError
from paceline.types import Version
from rollout_svc.engines import runner
from rollout_svc.engines.base import Request
from rollout_svc.engines.runner import WrongVersionError
from rollout_svc.engines.sampling_params import SamplingParams
from tests.support.models import DEVICE, EOS, OTHER_EOS
from tests.support.rig import PROMPT, Rig, at_an_even_token

SLOW_ENGINES = [
    pytest.param("vllm", marks=[pytest.mark.slow, pytest.mark.vllm35]),
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("dynamic", "static")),
]


def rig_for(models, name, **rollout):
    if name in ("dynamic", "static"):
        return Rig(models("qwen3"), "qwen3", "megatron", batching=name, **rollout)
    return Rig(models("qwen3"), "qwen3", name, **rollout)


@pytest.fixture(scope="module", params=["transformers", *SLOW_ENGINES])
def shared_rig(request, models):
    return rig_for(models, request.param)


@pytest.fixture
def rig(shared_rig):
    shared_rig.swap(0)
    return shared_rig


def test_logprobs_match_transformers_for_uneven_requests_beyond_one_batch(rig):
    prompts = [PROMPT[:length] for length in (1, 5, 33, 70, 64, 2, 17, 40)]
    futures = [
        rig.submit(p, length=3 + i, temperature=0.5 + i / 8)[1] for i, p in enumerate(prompts)
    ]
    for index, future in enumerate(futures):
        for sample in future.result(200):
            assert (len(sample.tokens), sample.finish_reason) == (3 + index, "length")
            assert sample.versions == [rig.version] * len(sample.tokens)
            assert rig.agrees(rig.gaps(sample, 0))


def test_samples_follow_the_request_and_not_generation_config(rig):
    draws = [
        sample.tokens[0] for sample in rig.sample([1, 12], range(1000), length=1, temperature=1)
    ]
    with torch.no_grad():
        expected = rig.model(0)(torch.tensor([[1, 12]])).logits[0, -1].softmax(-1)
    found = torch.bincount(torch.tensor(draws), minlength=len(expected)) / len(draws)
    assert len(set(draws)) > 40
    assert (found - expected).abs().sum() / 2 < 0.13


@pytest.mark.parametrize(("top_k", "top_p"), [(2, 1.0), (20, 0.6), (256, 0.3)])
def test_under_top_k_and_top_p_logprobs_are_over_the_ids_that_are_reported(rig, top_k, top_p):
    rig.swap(0)
    for sample in rig.sample(length=6, top_k=top_k, top_p=top_p, returns_top_k_ids=True):
        ids = torch.tensor([PROMPT + sample.tokens[:-1]])
        rows = rig.model(0)(ids).logits[0, len(PROMPT) - 1 :].detach() / 0.7
        for row, token, logprob, top_k_ids in zip(
            rows, sample.tokens, sample.logprobs, sample.top_k_ids, strict=True
        ):
            expected = row[token] - row[top_k_ids].logsumexp(0)
            assert token in top_k_ids
            assert logprob == pytest.approx(expected.item(), abs=1e-4 if rig.is_exact else 0.1)
            top, order = row.topk(min(top_k, len(row)))
            count = int((top.softmax(0).cumsum(0) < top_p - 1e-6).sum()) + 1
            assert not rig.is_exact or sorted(top_k_ids) == sorted(order[:count].tolist())


def test_a_greedy_request_takes_the_likeliest_token_and_lists_the_top_logprobs(rig):
    rig.swap(0)
    rig.submit()  # Others in the batch still sample.
    (sample,) = rig.sample(seeds=[1], length=5, temperature=0, top_logprobs=3)
    ids = torch.tensor([PROMPT + sample.tokens[:-1]])
    expected = rig.model(0)(ids).logits[0, len(PROMPT) - 1 :].log_softmax(1).topk(3).values
    found = torch.tensor([[logprob for _, logprob in top] for top in sample.top_logprobs])
    assert torch.allclose(found, expected, atol=1e-4 if rig.is_exact else 0.1)
    assert sample.logprobs == found[:, 0].tolist()


def test_a_seed_decides_its_completion_whatever_else_runs(rig):
    alone = rig.sample(seeds=[2**64 - 1], length=5)[0].tokens
    crowd = [sample.tokens for sample in rig.sample(seeds=[5, 2**64 - 1, 6, 7], length=5)]
    assert crowd[1] == alone
    assert len(set(map(tuple, crowd))) == 4


def test_either_end_id_finishes_a_completion_even_as_its_last_allowed_token(rig):
    ends = {EOS, OTHER_EOS}
    samples = rig.sample([1, 12], range(400), length=2, temperature=2, stop=ends)
    assert {s.tokens[-1] for s in samples if len(s.tokens) == 2} >= ends
    for sample in samples:
        assert sample.finish_reason == ("stop" if sample.tokens[-1] in ends else "length")
        assert not ends & set(sample.tokens[:-1])


def test_a_sample_that_meets_a_stop_is_cut_there_and_decoded_no_further(rig):
    options = {"seeds": range(20), "top_k": 30, "returns_top_k_ids": True}  # Over one batch.
    whole = rig.sample(length=12, **options)
    rig.runner.stats.take()
    stopped = rig.sample(length=400, find_stop=at_an_even_token, **options)
    assert rig.runner.stats.take().tokens < 20 * 15
    assert len({len(sample.tokens) for sample in stopped}) > 2
    for sample, uncut in zip(stopped, whole, strict=True):
        length = at_an_even_token(sample.tokens, 0)
        assert not rig.is_exact or sample.tokens[:12] == uncut.tokens[:length]
        parts = sample.tokens, sample.logprobs, sample.versions, sample.top_k_ids
        assert ({*map(len, parts)}, sample.finish_reason) == ({length}, "stop")


def test_a_cut_drops_the_experts_of_the_tokens_that_a_burst_added():
    (sample,) = Request([1, 2], [0], SamplingParams(9)).samples
    sample.tokens, sample.experts = [5, 6, 7], bytearray(b"11225566")
    sample.stop_at(2)
    assert (sample.tokens, sample.experts) == ([5, 6], b"112255")


def test_a_completion_may_fill_the_context(rig):
    (sample,) = rig.sample([11] * (rig.spec.max_length - 1), seeds=[1], length=1)
    assert rig.agrees(rig.gaps(sample, 0))


def test_each_token_is_stamped_with_the_version_that_sampled_it(rig):
    # With all but the head equal, cached keys stay exact, so each token shows its true version.
    rig.model(100).load_state_dict(
        rig.model(0).state_dict() | {"lm_head.weight": rig.model(1).lm_head.weight}
    )
    old, (request, future) = rig.version, rig.submit(length=300)
    new = rig.swap_in_flight(request, 100)
    for sample in future.result(200):
        cut = sample.versions.count(old)
        assert 0 < cut < 300
        assert sample.versions == [old] * cut + [new] * (300 - cut)
        assert rig.agrees(rig.gaps(sample, 0)[:cut])
        assert rig.agrees(rig.gaps(sample, 100)[cut:])
        assert not rig.agrees(rig.gaps(sample, 100)[:cut])


def test_no_prefix_is_reused_across_a_refit_even_while_the_old_request_runs(rig):
    request, running = rig.submit(length=400)
    rig.swap_in_flight(request, 1)
    for sample in rig.sample():
        assert rig.agrees(rig.gaps(sample, 1))
    running.cancel()


def test_a_request_queued_before_a_refit_is_prefilled_after_it(rig):
    request, blocking = rig.submit(seeds=range(16), length=400)
    _, queued = rig.submit()
    new = rig.swap_in_flight(request, 1)
    blocking.cancel()
    for sample in queued.result(200):
        assert set(sample.versions) == {new}
        assert rig.agrees(rig.gaps(sample, 1))


def test_a_refit_keeps_every_address_and_decoding_shows_the_new_weights(rig):
    """On a GPU, vLLM decodes by replaying CUDA graphs that were captured before any refit."""
    addresses = [parameter.data_ptr() for parameter in rig.engine.model.parameters()]
    rig.swap(2)
    assert [parameter.data_ptr() for parameter in rig.engine.model.parameters()] == addresses
    for sample in rig.sample():
        assert rig.agrees(rig.gaps(sample, 2))
        assert not rig.agrees(rig.gaps(sample, 0)[1:])


def test_a_cancelled_request_stops_and_frees_its_room(rig):
    request, future = rig.submit(seeds=range(16), length=400)
    release = rig.pause(request, 2)
    future.cancel()
    release()
    assert len(rig.sample(seeds=range(16))) == 16
    assert len(request.samples[0].tokens) < 400


def test_a_half_loaded_engine_serves_nothing_until_it_is_whole(rig):
    def torn():
        yield from rig.weights(1)[:5]
        raise ConnectionError("the sender died")

    with pytest.raises(ConnectionError):
        rig.runner.swap(torn(), Version("run", rig.version + 1))
    request, future = rig.submit()
    assert not concurrent.futures.wait([future], timeout=0.5).done
    assert not request.samples[0].tokens
    rig.swap(2)
    assert all(rig.agrees(rig.gaps(sample, 2)) for sample in future.result(200))


def test_only_an_engine_that_is_time_shared_may_sleep(rig):
    with pytest.raises(PacelineError, match="colocate=turns"):
        rig.runner.sleep()


@pytest.mark.parametrize("name", ["transformers", *SLOW_ENGINES[1:]])
def test_a_sleeping_engine_has_its_weights_back_before_it_samples_or_refits(models, name):
    rig = rig_for(models, name, colocate="turns")
    rig.swap(0)
    _, running = rig.submit(length=30)
    rig.runner.sleep()
    assert running.done()
    assert not any(p.untyped_storage().nbytes() for p in rig.engine.model.parameters())
    assert all(rig.agrees(rig.gaps(sample, 0)) for sample in rig.sample())
    rig.runner.sleep()
    rig.swap(1)
    assert all(rig.agrees(rig.gaps(sample, 1)) for sample in rig.sample())


@pytest.mark.gpu
@pytest.mark.vllm35
def test_vllm_sleeps_and_wakes_although_a_neighbour_takes_the_memory_it_frees(models, monkeypatch):
    rig, taken = rig_for(models, "vllm", colocate="turns"), []
    rig.swap(0)
    backend = type(rig.engine._core.model_executor.driver_worker._get_sleep_mode_backend())
    suspend = backend.suspend

    def crowded(self, level):
        suspend(self, level)
        taken.append(torch.empty(4 << 30, dtype=torch.uint8, device=DEVICE))

    monkeypatch.setattr(backend, "suspend", crowded)
    rig.runner.sleep()
    assert taken and all(rig.agrees(rig.gaps(sample, 0)) for sample in rig.sample())


@pytest.mark.parametrize("ahead, incarnation", [(1, "run"), (0, "another trainer")])
def test_a_request_for_other_weights_is_refused(rig, ahead, incarnation):
    request = Request(PROMPT, [1], SamplingParams(max_tokens=2))
    with pytest.raises(WrongVersionError):
        rig.runner.submit(request, Version(incarnation, rig.version + ahead)).result(60)


def test_an_idle_engine_prefills_a_burst_of_prompts_together(models, monkeypatch):
    monkeypatch.setattr(runner, "_GAP_SECONDS", 1)
    monkeypatch.setattr(runner, "_BURST_SECONDS", 60)
    rig, read = Rig(models("qwen3"), "qwen3", "transformers"), []
    rig.swap(0)
    embedding = rig.engine.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, out: read.append(inputs[0].numel()))
    first = rig.submit(PROMPT[:5], length=1)[1]
    assert not concurrent.futures.wait([first], timeout=0.1).done
    rig.sample(PROMPT[:7], length=1)
    assert read[0] == 4 + 6  # Each last token is left to the first decode step.


def test_an_engine_that_crashes_tells_all_who_wait(models):
    rig = Rig(models("qwen3"), "qwen3", "transformers")
    rig.swap(0)
    rig.engine.step = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rig.sample()
    with pytest.raises(ZeroDivisionError):
        rig.swap(1)


@pytest.mark.slow
@pytest.mark.vllm35
def test_the_same_weights_give_an_fp8_engine_the_same_bytes_and_scales(models):
    rig = Rig(models("qwen3"), "qwen3", "vllm", quantization="fp8")

    def after(seed):
        rig.swap(seed)
        tensors = dict(rig.engine.model.named_parameters())
        assert any(t.dtype == torch.float8_e4m3fn for t in tensors.values())
        flat = {name: t.contiguous().flatten().view(torch.uint8) for name, t in tensors.items()}
        return {name: bytes(t.cpu().numpy()) for name, t in flat.items()}

    first, other = after(0), after(1)
    assert after(0) == after(0) == first
    assert all(other[name] != first[name] for name in first)
    rig.swap(0)
    assert max(rig.gaps(sample, 0).mean() for sample in rig.sample()) < 0.3
