"""Every engine applies adapters beside the frozen weights, against peft."""

import pytest
import torch

from paceline.models import hf, patches
from paceline.models.initial_blocks import InitialTensors, unloaded_model
from paceline.models.lora.decoding import adapted_projections
from paceline.models.lora.layout import A, B
from paceline.models.weights import SharedWeights
from paceline.types import Version
from refit.resident import allocate_in_one_buffer
from rollout_svc.engines.base import Request
from rollout_svc.engines.embedded import cuda_graphs
from rollout_svc.engines.runner import WrongVersionError
from rollout_svc.engines.sampling_params import SamplingParams
from tests.support.lora import WITH_EXPERTS, random_adapters, with_peft
from tests.support.models import DEVICE, plain_logprobs, random_model
from tests.support.rig import PROMPT, Rig

slow = pytest.mark.slow
LORA = {"rank": 8, "alpha": 12}
SOME = LORA | {"targets": ["v_proj", "q_proj", "down_proj"]}
EXPERTS = {"lora": LORA | {"targets": WITH_EXPERTS}}
SPLIT = {"tensor_parallel": 2, "expert_parallel": 2}


class LoraRig(Rig):
    def __init__(self, folder, kind, engine, lora=LORA, **options):
        super().__init__(folder, kind, engine, lora=lora, **options)
        self.runner.swap(self.weights(0), None)

    def refit(self, factors):
        """Returns what peft makes of the same adapters."""
        rounded = {name: factor.to(self.spec.dtype) for name, factor in factors.items()}
        self.version += 1
        on_device = [(name, factor.to(DEVICE)) for name, factor in rounded.items()]
        self.runner.swap(on_device, Version("run", self.version))
        return with_peft(self.model(0), self.layout, rounded)

    @torch.no_grad()
    def follows(self, model):
        gaps = [
            plain_logprobs(model, PROMPT, one.tokens, 0.7) - torch.tensor(one.logprobs)
            for one in self.sample(length=5)
        ]
        return bool(self.agrees(torch.cat(gaps).abs()))


def exercise(folder, kind, engine, options):
    rig = LoraRig(folder, kind, engine, **options)
    first = rig.refit(random_adapters(rig.layout, 0))
    found = {"at first": rig.follows(first) and not rig.follows(rig.model(0))}
    second = rig.refit(random_adapters(rig.layout, 1))
    found["after a refit"] = rig.follows(second) and not rig.follows(first)
    if "colocate" in options:
        rig.runner.sleep()
        found["after a sleep"] = rig.follows(second)
    rig.runner.close()
    return found


TURNS = {"colocate": "turns"}
CASES = {
    "embedded": ("qwen2", "transformers", TURNS),
    "embedded-some-targets": ("qwen3", "transformers", {"lora": SOME}),
    "embedded-conv1d": ("gpt2", "transformers", {}),
    "embedded-experts": ("gpt_oss", "transformers", EXPERTS),
    "embedded-padded": ("mamba", "transformers", TURNS),
}
SLOW_CASES = {
    "vllm-reordered-rows": ("gpt_neox", "vllm", {}),
    "vllm-tp2": ("qwen2", "vllm", TURNS | {"tensor_parallel": 2, "lora": SOME}),
    "megatron-own-layers-tp2": ("qwen2", "megatron", TURNS | {"tensor_parallel": 2, "lora": SOME}),
    "megatron-experts-tp2-ep2": ("qwen3_moe", "megatron", EXPERTS | SPLIT),
}


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(c, marks=slow) for c in SLOW_CASES)])
def test_an_engine_computes_what_peft_does_through_refits(project, models, case):
    kind, engine, options = (CASES | SLOW_CASES)[case]
    arguments = models(kind), kind, engine, options
    is_split = "tensor_parallel" in options
    found = project.call(exercise, *arguments) if is_split else exercise(*arguments)
    assert found == dict.fromkeys(found, True)


def too_small_to_merge(rig, token):
    """Returns adapters that raise a token's logprob, yet move each weight by under half a step."""
    model = rig.model(0)
    plain_logprobs(model, PROMPT, [token], 1).sum().backward()
    factors = {name: torch.zeros(shape) for name, shape in rig.layout.shapes.items()}
    for target in rig.layout.targets:
        weight = model.get_parameter(target.weight)
        left, _, right = torch.linalg.svd(weight.grad)
        factors[target.layer + A][0] = right[0].sign()
        factors[target.layer + B][:, 0] = left[:, 0].sign() * 0.45 * 2**-11 / rig.layout.scale
        delta = rig.layout.scale * factors[target.layer + B] @ factors[target.layer + A]
        assert torch.equal((weight + delta).bfloat16(), weight.bfloat16())
    return factors


def with_coarse_weights(kind, seed):
    """Each weight of a layer lies between 2^-4 and 2^-3, where bfloat16's step is 2^-11."""
    model = random_model(kind, seed)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight.data = weight.sign() * weight.abs().clamp(0.063, 0.124)
    return model


@pytest.mark.parametrize(
    "engine", ["transformers", *(pytest.param(one, marks=slow) for one in ("vllm", "megatron"))]
)
def test_an_update_that_a_merge_in_bfloat16_would_round_away_reaches_the_samples(models, engine):
    rig = LoraRig(models("qwen3"), "qwen3", engine, make=with_coarse_weights, bf16=True)

    def logprobs():
        (sample,) = rig.sample(seeds=[0], length=1, temperature=1, top_logprobs=8)
        return dict(sample.top_logprobs[0])

    rig.refit({name: torch.zeros(shape) for name, shape in rig.layout.shapes.items()})
    before = logprobs()
    token = list(before)[3]
    adapted = rig.refit(too_small_to_merge(rig, token))
    new, old = (plain_logprobs(one, PROMPT, [token], 1).item() for one in (adapted, rig.model(0)))
    assert new - old > 0.1
    assert logprobs()[token] - before[token] == pytest.approx(new - old, rel=0.35)


def test_nothing_is_served_on_the_frozen_weights_alone(models):
    rig = LoraRig(models("qwen3"), "qwen3", "transformers")
    rig.refit(random_adapters(rig.layout, 0))
    rig.runner.swap(rig.weights(0), None)
    with pytest.raises(WrongVersionError):
        rig.runner.submit(Request(PROMPT, [1], SamplingParams(2)), None).result(60)


@pytest.mark.parametrize("lora", [LORA, SOME])
def test_merged_projections_take_a_refit_and_copy_no_shared_weight(models, lora):
    """A CUDA graph is captured with these in place, and on a GPU the engine replays one here."""
    rig = LoraRig(models("qwen2"), "qwen2", "transformers", lora)
    learners, initial = unloaded_model(rig.spec, DEVICE), InitialTensors(rig.spec)
    flat = allocate_in_one_buffer(learners, DEVICE)
    shared = SharedWeights(
        (n, t.data.copy_(initial.read(n))) for n, t in hf.named_weights(learners)
    )
    rig.runner.swap(shared, None)
    model = rig.engine.model
    merged = patches.merged_projections(model) | adapted_projections(model)
    assert sum(name.endswith("_proj") for _, name in merged) == 2 * 5
    for name, weight in model.named_parameters():
        is_shared = weight.untyped_storage().data_ptr() == flat.data_ptr()
        assert is_shared != ("lora_" in name) or name.endswith("bias")

    if rig.engine.uses_graphs:  # The merge above has moved the adapters.
        rig.engine._runner.use_new_graphs()
        merged = {}
    for seed in 0, 1:
        expected = rig.refit(random_adapters(rig.layout, seed))
        with patches.replaced(merged):
            assert rig.follows(expected)

    before = flat.clone()
    rig.runner.swap(rig.weights(1), None)  # As from a trainer that has started again elsewhere.
    assert torch.equal(flat, before)


@pytest.mark.gpu
def test_a_refit_of_adapters_captures_no_graph(models, monkeypatch):
    rig = LoraRig(models("qwen2"), "qwen2", "transformers", bf16=True)
    assert rig.follows(rig.refit(random_adapters(rig.layout, 0))) and rig.engine.uses_graphs
    monkeypatch.delattr(cuda_graphs.GraphCapturer, "capture")
    assert rig.follows(rig.refit(random_adapters(rig.layout, 1)))
