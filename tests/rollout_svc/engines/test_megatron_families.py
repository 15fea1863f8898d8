"""Transformers' layers in Megatron's engines, against eager Transformers on one rank."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode

from paceline.config.parallel import ParallelConfig
from paceline.errors import PacelineError
from paceline.models.hf import named_weights
from rollout_svc.engines.base import EngineConfig, Request
from rollout_svc.engines.registry import _build, _check
from rollout_svc.engines.sampling_params import SamplingParams
from tests.support.megatron import DENSE, loaded_names, on_ranks, save_models, splittable_model
from tests.support.models import DEVICE, configure, plain_logprobs
from tests.support.rig import PROMPT

pytestmark = pytest.mark.slow

LAYOUTS = {
    "one-rank": {},
    "tp2-pp2-ep2": {"tensor_parallel": 2, "pipeline_parallel": 2, "expert_parallel": 2}
    | {"colocate": "turns"},  # A refit then makes the running sequences prefill again.
}
LATENT = ["deepseek_v3", "glm4_moe_lite"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("families"))


def engine_config(folder, dtype="float32", **rollout):
    config, spec = configure(
        folder, model={"dtype": dtype}, rollout={"engine": "megatron", "max_running": 4} | rollout
    )
    return EngineConfig(config.rollout, spec, DEVICE, True, False)


def request(start, stop, length):
    return Request(PROMPT[start:stop], [1, 2], SamplingParams(length, 0.7))


def refit(engine, model):
    for output in engine.drain():
        output.extend_samples()
    weights = loaded_names(named_weights(model))
    engine.update_weights((name, tensor.detach().to(DEVICE)) for name, tensor in weights.items())


def run(engine, until):
    while not until.is_finished:
        engine.step().extend_samples()


@torch.no_grad()
def gaps(model, sample):
    expected = plain_logprobs(model, sample.request.prompt, sample.tokens, 0.7)
    return (expected - torch.tensor(sample.logprobs)).abs()


def with_head_of(other, model):
    model = copy.deepcopy(model)
    if not model.config.tie_word_embeddings:
        model.lm_head = other.lm_head
    return model


def all_gaps(kind, config):
    """Prompts arrive while others decode, and take the slots of those that have ended."""
    engine, old, new = _build(config), splittable_model(kind), splittable_model(kind, 1)
    early, running, late, after = (
        request(*sizes) for sizes in [(0, 6, 2), (3, 8, 9), (0, 66, 3), (1, 2, 3)]
    )
    refit(engine, old)
    engine.add(early)
    engine.add(running)
    run(engine, until=early)
    # With a new head alone, cached keys and states stay exact.
    refit(engine, now := with_head_of(new, old))
    cut = len(running.samples[0].tokens)
    engine.add(late)
    run(engine, until=late)
    run(engine, until=running)
    assert 0 < cut < 9
    found = [gaps(old, sample)[:cut] for sample in early.samples + running.samples]
    found += [gaps(now, sample)[cut:] for sample in running.samples]
    found += [gaps(now, sample) for sample in late.samples]
    # On a GPU, any other engine's CUDA graphs would go on reading the old addresses.
    if config.settings.time_shared or DEVICE.type == "cpu":
        engine.sleep()
        engine.wake()
    refit(engine, new)
    engine.add(after)
    run(engine, until=after)
    return torch.cat(found + [gaps(new, sample) for sample in after.samples])


def exercise(folders, rollout):
    return {
        (kind, batching): all_gaps(kind, engine_config(folder, batching=batching, **rollout))
        for kind, folder in folders.items()
        for batching in ("dynamic", "static")
        if (kind not in LATENT or batching == "static") and not (kind in DENSE and rollout)
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_family_decodes_through_refits(project, folders, layout):
    rollout = LAYOUTS[layout]
    found = on_ranks(project, ParallelConfig.of(rollout).world_size, exercise, folders, rollout)[0]
    assert not {case: gaps for case, gaps in found.items() if not gaps.max() < 2e-4}


def test_a_drain_leaves_no_old_logits_although_the_cache_is_full(folders):
    """The head changes every three steps, while sequences end, pause and are evicted."""
    engine = _build(engine_config(folders["qwen3_moe"], max_running=8, kv_cache_gib=2**-8))
    old = splittable_model("qwen3_moe")
    models = old, with_head_of(splittable_model("qwen3_moe", 1), old)
    requests = [request(start, 60, 200 + 9 * start) for start in range(4)]
    heads = {sample: [] for one in requests for sample in one.samples}
    refit(engine, old)
    for one in requests:
        engine.add(one)
    for turn in range(200):
        for _ in range(3):
            engine.step().extend_samples()
        refit(engine, models[(turn + 1) % 2])
        for sample, own in heads.items():
            own += [turn % 2] * (len(sample.tokens) - len(own))
    assert engine._engine.evicted_request_count
    for sample, own in heads.items():
        assert len(own) == sample.request.params.max_tokens
        both = torch.stack([gaps(model, sample) for model in models])
        assert both[own, range(len(own))].max() < 2e-4


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "nemotron_h", "qwen3_next"])
def test_bfloat16_is_near_the_reference(folders, kind):
    """On a GPU this has CUDA graphs. Rounding gives a token other experts now and then."""
    assert all_gaps(kind, engine_config(folders[kind], "bfloat16")).median() < 0.05


class HostReads(TorchFunctionMode):
    """Notes each call that would wait for a GPU, or copy to it, which no CUDA graph can hold."""

    NAMES = "item tolist numpy __bool__ __int__ __index__ nonzero bincount unique tensor"

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.found |= {func.__name__} & set(self.NAMES.split())
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["gpt_oss", "nemotron_h", "qwen3_5_moe"])
def test_steps_in_the_shapes_of_cuda_graphs_are_right_and_read_nothing_on_the_host(
    folders, monkeypatch, kind
):
    """Megatron pads the steps as it would for graphs, and they then run without one."""
    from megatron.core.transformer.cuda_graphs import CudaGraphManager

    from paceline.kernels import paged_attention
    from rollout_svc.engines.megatron import dynamic, settings

    reads, sizes, on_cpu = HostReads(), set(), paged_attention.in_torch

    def run_eagerly(_, model, arguments, options):
        sizes.add(arguments[0].numel())
        with reads:
            return (model.forward(*arguments, **options),)

    def unwatched(*arguments):
        with torch._C.DisableTorchFunction():
            return on_cpu(*arguments)

    for module in dynamic, settings:
        monkeypatch.setattr(module, "graph_options", lambda _: settings.GRAPH_OPTIONS)
    monkeypatch.setattr(
        CudaGraphManager, "__init__", lambda own, *_, **__: torch.nn.Module.__init__(own)
    )
    monkeypatch.setattr(CudaGraphManager, "__call__", run_eagerly)
    monkeypatch.setattr(paged_attention, "in_torch", unwatched)
    assert all_gaps(kind, engine_config(folders[kind], max_running=8)).max() < 2e-4
    assert sizes >= {2, 4, 8} and not reads.found


@pytest.mark.parametrize(
    ("kind", "rollout", "message"),
    [
        ("deepseek_v3", {}, "latent attention under dynamic batching"),
        ("nemotron_h", {"engine_args": {"enable_prefix_caching": True}}, "must be False"),
        ("nemotron_h", {"kv_cache_gib": 0.002, "max_running": 1024}, "recurrent states of 1024"),
    ],
)
def test_what_cannot_work_is_refused_by_name(folders, kind, rollout, message):
    config = engine_config(folders[kind], **rollout)
    with pytest.raises(PacelineError, match=message):
        _check(config)
        _build(config)
