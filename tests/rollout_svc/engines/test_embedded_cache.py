"""The embedded engine's paged cache and bursts. A CPU runs them as a GPU does, without graphs."""

from collections import Counter

import pytest
import torch

from paceline.errors import PacelineError
from rollout_svc.engines.embedded import engine
from rollout_svc.engines.embedded.model_runner import ModelRunner
from rollout_svc.engines.embedded.scheduler import Scheduler
from tests.support.experts import random_mixture
from tests.support.models import DEVICE, save_tiny_model
from tests.support.rig import PROMPT, Rig, used_kv_pages

ONE_SEQUENCE_GIB = 1030 * 2048 / 2**30  # The least that holds the tiny model's whole context.


@pytest.fixture(params=[1, 4] if DEVICE.type == "cpu" else [4], ids="burst{}".format)
def make_rig(request, models, monkeypatch):
    monkeypatch.setitem(engine.BURST_STEPS, DEVICE.type, request.param)

    def make(kind="qwen3", **options):
        rig = Rig(models(kind), kind, "transformers", **options)
        rig.swap(0)
        return rig

    return make


def spy(monkeypatch, owner, name):
    """Returns a list that gets the arguments of each call."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args[1:]) or real(*args))
    return calls


@pytest.fixture
def prefilled(monkeypatch):
    calls = spy(monkeypatch, ModelRunner, "prefill")
    return lambda: [chunk.stop - chunk.start for (chunks,) in calls for chunk in chunks]


def test_a_group_is_prefilled_once_and_leaks_no_page(make_rig, prefilled):
    rig = make_rig()
    samples = rig.sample(seeds=range(8), length=6)
    assert prefilled() == [len(PROMPT) - 1]
    assert all(rig.agrees(rig.gaps(sample, 0)) for sample in samples)
    assert used_kv_pages(rig.engine) == 0


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "nemotron_h"])
def test_a_long_prompt_is_prefilled_in_chunks(make_rig, prefilled, kind):
    rig = make_rig(kind, max_batch_tokens=30)
    samples = rig.sample(length=5)
    assert prefilled() == [30, 30, len(PROMPT) - 61]
    assert all(rig.agrees(rig.gaps(sample, 0)) for sample in samples)


def test_prompts_that_end_around_a_pages_edge_decode_rightly(make_rig):
    rig = make_rig()
    futures = [rig.submit(PROMPT[:length], length=5)[1] for length in (1, 2, 63, 64, 65, 66)]
    assert all(rig.agrees(rig.gaps(s, 0)) for future in futures for s in future.result(60))


def test_a_next_turn_reuses_the_last_ones_pages_until_a_refit(make_rig, prefilled):
    rig = make_rig()
    (first,) = rig.sample(seeds=[1], length=57)
    turn = [*PROMPT, *first.tokens, 5, 6]
    (second,) = rig.sample(turn, seeds=[2], length=4)
    rig.swap(1)
    (third,) = rig.sample(turn, seeds=[2], length=4)
    assert prefilled() == [len(PROMPT) - 1, len(turn) - 1 - 128, len(turn) - 1]
    assert rig.agrees(rig.gaps(second, 0)) and rig.agrees(rig.gaps(third, 1))


@pytest.mark.parametrize("deterministic", [False, True])
def test_groups_share_a_system_prompt_until_a_refit(make_rig, prefilled, deterministic):
    rig, system = make_rig(deterministic=deterministic), PROMPT[:64]
    prompts = [[*system, 5, 6, 7], [*system, 8, 9], [*system, 4]]
    for seed in 0, 1:
        rig.swap(seed)
        futures = [rig.submit(prompt, length=4)[1] for prompt in prompts]
        assert all(rig.agrees(rig.gaps(s, seed)) for future in futures for s in future.result(60))
    assert prefilled() == ([66, 65, 64] if deterministic else [66, 1, 0]) * 2
    assert used_kv_pages(rig.engine) == 0


def test_the_pages_of_a_sample_that_spans_a_refit_are_not_reused(make_rig):
    rig = make_rig()
    request, future = rig.submit(seeds=[1], length=60)
    rig.swap_in_flight(request, 1)
    turn = PROMPT + future.result(60)[0].tokens
    assert rig.agrees(rig.gaps(rig.sample(turn, seeds=[2], length=4)[0], 1))


@pytest.mark.parametrize("top_k", [0, 5])
def test_a_full_cache_preempts_and_changes_no_token(make_rig, monkeypatch, top_k):
    def sample_all(rig):
        options = {"length": 90, "top_k": top_k}
        futures = [rig.submit(PROMPT[n : n + 60], seeds=[n, 99], **options)[1] for n in range(8)]
        return [sample for future in futures for sample in future.result(200)]

    expected, preempted = sample_all(make_rig()), spy(monkeypatch, Scheduler, "preempt")
    rig = make_rig(kv_cache_gib=ONE_SEQUENCE_GIB)
    samples = sample_all(rig)
    assert preempted and used_kv_pages(rig.engine) == 0
    for sample, roomy in zip(samples, expected, strict=True):
        assert sample.tokens == roomy.tokens
        assert sample.logprobs == pytest.approx(roomy.logprobs, abs=2e-4)


def test_a_recurrent_state_starts_afresh_after_preemption_and_in_a_next_turn(make_rig, monkeypatch):
    preempted = spy(monkeypatch, Scheduler, "preempt")
    rig = make_rig("qwen3_5_text", kv_cache_gib=ONE_SEQUENCE_GIB / 4 + 2**-15, max_running=8)
    samples = rig.sample(PROMPT[:5], seeds=range(8), length=140)
    assert preempted
    (turn,) = rig.sample(seeds=[1], length=2)
    samples += rig.sample([*PROMPT, *turn.tokens, 5], seeds=[1], length=3)
    samples += rig.sample(PROMPT[:1], length=3)
    assert all(rig.agrees(rig.gaps(sample, 0)) for sample in samples)


def test_latent_attention_caches_no_key_for_each_head(tmp_path):
    folder = save_tiny_model(tmp_path, "deepseek_v3", random_mixture("deepseek_v3"))
    keys, values = Rig(folder, "deepseek_v3", "transformers").engine._runner._cache.pages[0]
    assert (keys.shape[2:], values.shape[2:]) == ((1, 32), (1, 16))


def test_recurrent_states_limit_how_many_sequences_run(models):
    folder, gib = models("mamba2"), 2**-10  # Each sequence's states take 23,296 bytes.
    assert (
        Rig(folder, "mamba2", "transformers", max_running=None, kv_cache_gib=gib).engine.max_running
        == 22
    )
    with pytest.raises(PacelineError, match=r"states of 50 sequences.*lower rollout\.max_running"):
        Rig(folder, "mamba2", "transformers", max_running=50, kv_cache_gib=gib)


def test_experts_are_reported_once_for_each_token_despite_preemption(make_rig, monkeypatch):
    roomy = make_rig("qwen3_moe", reports_experts=True).sample(seeds=range(8), length=130)
    preempted = spy(monkeypatch, Scheduler, "preempt")
    rig = make_rig("qwen3_moe", reports_experts=True, kv_cache_gib=ONE_SEQUENCE_GIB)
    samples = rig.sample(seeds=range(8), length=130)
    assert preempted
    assert {len(sample.experts) for sample in samples} == {(len(PROMPT) + 129) * 2 * 2}
    assert [sample.experts for sample in samples] == [sample.experts for sample in roomy]


def test_rows_with_different_settings_decode_together_as_they_do_alone(make_rig):
    rig = make_rig()
    settings = [{}, {"top_k": 3}, {"top_p": 0.6}, {"temperature": 0}, {"top_logprobs": 2}]
    alone = [rig.sample(seeds=[7], **options)[0] for options in settings]
    futures = [rig.submit(seeds=[7], **options)[1] for options in settings]
    for future, expected in zip(futures, alone, strict=True):
        (found,) = future.result(60)
        assert found.tokens == expected.tokens
        assert found.logprobs == pytest.approx(expected.logprobs, abs=2e-4)


def test_a_group_beyond_max_running_draws_from_the_models_distribution(make_rig):
    rig, count = make_rig(max_running=256), 4000
    drawn = Counter(s.tokens[0] for s in rig.sample(PROMPT[:3], seeds=range(count), length=1))
    logits = rig.model(0)(torch.tensor([PROMPT[:3]])).logits[0, -1].detach()
    expected = count * (logits / 0.7).softmax(0)
    found = torch.tensor([drawn[token] for token in range(len(expected))])
    # Chi-squared with 63 degrees of freedom passes 104 once in a thousand.
    assert ((found - expected) ** 2 / expected).sum() < 104


def test_graphs_are_captured_again_when_a_refit_moves_a_routers_bias(make_rig, monkeypatch):
    rig, renewals = make_rig("glm4_moe", bf16=True), []
    monkeypatch.setattr(rig.engine, "uses_graphs", True)
    monkeypatch.setattr(ModelRunner, "use_new_graphs", lambda _: renewals.append(1))
    weights = [(n, t.float() if "correction_bias" in n else t) for n, t in rig.weights(1)]
    for _ in range(2):
        rig.engine.update_weights(weights)
    assert len(renewals) == 1


@pytest.mark.gpu
def test_a_refit_captures_no_new_graph(make_rig):
    rig = make_rig()
    graphs = dict(rig.engine._runner._graphs)
    rig.swap(1)
    assert rig.agrees(rig.gaps(rig.sample()[0], 1))
    assert graphs and rig.engine._runner._graphs == graphs
