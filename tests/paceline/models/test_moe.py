"""`Routers` takes over any router without changing it, and can force its choice."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.checkpoint import noop_context_fn

from paceline.config.parallel import ParallelConfig
from paceline.config.schema import LoraConfig
from paceline.errors import PacelineError
from paceline.models import patches
from paceline.models.dims import ModelDims
from paceline.models.lora.layers import add_adapters
from paceline.models.lora.targets import candidates, layout_of
from paceline.models.moe import Routers
from tests.support.experts import MIXTURES, random_mixture
from tests.support.models import DEVICE, random_model
from trainer_svc.learners.hf import fsdp

TOKENS, OTHERS = torch.randint(64, (2, 1, 12), generator=torch.Generator().manual_seed(0))


def run(model, tokens=TOKENS):
    """Returns the logprobs, every gradient, and the ids and weights that each block was given."""
    given, blocks = [], [one.experts for one in model.modules() if hasattr(one, "experts")]
    hooks = [one.register_forward_pre_hook(lambda _, a: given.append(a[1:])) for one in blocks]
    model.zero_grad()
    logprobs = model(tokens.to(model.device), use_cache=False).logits.float().log_softmax(-1)
    for hook in hooks:
        hook.remove()
    logprobs[0, :, 3].sum().backward()
    ids, weights = (torch.stack(part) for part in zip(*given, strict=True))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return (logprobs, gradients), ids.sort().values, weights


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_router_computes_as_it_did_and_replays_any_tokens_experts(kind):
    model = random_mixture(kind).to(DEVICE)
    (expected, own, _), (_, others, _) = run(model), run(model, OTHERS)
    routers = Routers(model)
    for layer in fsdp.layers_of(model):
        patches.recompute_activations(layer, noop_context_fn)
    torch.testing.assert_close(run(model)[0], expected, atol=1e-4, rtol=1e-4)
    of_own = routers.chosen().flatten(1)
    run(model, OTHERS)

    routers.replay = routers.chosen().flatten(1)
    (logprobs, _), ids, weights = run(model)
    assert torch.equal(ids, others) and not torch.equal(ids, own)
    assert weights.min() > 0 and (logprobs - expected[0]).abs().max() > 1e-3
    routers.replay = of_own
    torch.testing.assert_close(run(model)[0], expected, atol=1e-4, rtol=1e-4)


def test_forced_experts_keep_the_routers_own_weights_and_gradients():
    model = random_mixture("deepseek_v3")
    reference, routers = copy.deepcopy(model), Routers(model)
    run(model, OTHERS)
    forced = routers.chosen()
    for layer in 1, 2:
        gate, ids = reference.model.layers[layer].mlp.gate, forced[:, layer].long()

        def by_hand(hidden, gate=gate, ids=ids):
            weights = (hidden[0] @ gate.weight.T).sigmoid().gather(1, ids)
            return None, 2.5 * weights / weights.sum(1, keepdim=True), ids

        gate.forward = by_hand
    routers.replay = forced.flatten(1)
    torch.testing.assert_close(run(model)[0], run(reference)[0], atol=1e-4, rtol=1e-4)
    assert forced[:, 0].tolist() == [[0, 1]] * 12  # The dense layer.


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "granitemoe", "phimoe", "jamba"])
def test_a_router_in_a_bfloat16_model_scores_in_float32(kind):
    model = random_mixture(kind).bfloat16()
    routers, block = Routers(model), [m for m in model.modules() if hasattr(m, "experts")][-1]
    run(model, TOKENS[:, :1])
    router, hidden = getattr(block, "gate", None) or block.router, torch.zeros(1, 1, 128)
    for parameter in router.parameters():
        parameter.data.zero_()
    hidden[..., :2] = torch.tensor([1, 2**-11])  # Too close for bfloat16 to tell the scores apart.
    router.weight.data[:4, :2] = torch.tensor([[1, 0], [1, 3], [1, 1], [1, 2]])
    block(hidden.bfloat16())
    assert routers.chosen()[0, -1].tolist() == [1, 3]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4_text", "jamba"])
def test_replay_holds_between_compiled_layers_and_under_adapters(kind):
    model = random_mixture(kind)
    routers = Routers(model)
    targets = [target for target in candidates(model) if "router" not in target.weight]
    add_adapters(model, layout_of(targets, LoraConfig(rank=8)))
    others = run(model, OTHERS)[1]
    routers.replay = routers.chosen().flatten(1)
    for layer in fsdp.layers_of(model)[-1:]:
        layer.forward = torch.compile(layer.forward, dynamic=True, backend="eager")
    assert torch.equal(run(model)[1], others)


def replay_sharded(rank, path):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    for kind in "glm4_moe", "jamba":
        whole, sharded = random_mixture(kind), random_mixture(kind)
        routers, root = Routers(whole), fsdp.Root(sharded, Routers(sharded))
        fsdp.shard(root, torch.float32, torch.device("cpu"))
        run(whole, OTHERS)
        routers.replay = root.routers.replay = routers.chosen().flatten(1)
        logprobs = root(lambda model, _: model(TOKENS, use_cache=False).logits.log_softmax(-1))
        logprobs[0, :, 3].sum().backward()
        gradients = {name: p.grad.full_tensor() / 2 for name, p in sharded.named_parameters()}
        torch.testing.assert_close((logprobs, gradients), run(whole)[0], atol=1e-4, rtol=1e-4)
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_sharded_model_replays_as_a_whole_one_does(tmp_path):
    torch.multiprocessing.spawn(replay_sharded, (tmp_path / "store",), nprocs=2)


def test_over_256_experts_take_two_bytes_each():
    model = random_model("qwen3_moe", num_experts=512, moe_intermediate_size=4, hidden_size=16)
    routers, others = Routers(model), run(model, OTHERS)[1]
    routers.replay = routers.chosen().flatten(1)
    assert routers.replay.shape == (12, ModelDims.of(model.config.to_dict()).replayed_bytes)
    assert torch.equal(run(model)[1], others) and others.max() > 255


def test_a_router_that_cannot_be_forced_runs_as_it_is_and_refuses_replay(monkeypatch):
    def by_sorting(self, hidden):
        weights, ids = (hidden @ self.weight.T).softmax(-1).sort(descending=True)
        return None, weights[:, :2], ids[:, :2]

    model = random_model("qwen3_moe")
    monkeypatch.setattr(type(model.model.layers[0].mlp.gate), "forward", by_sorting)
    expected, routers = run(model)[0], Routers(model)
    torch.testing.assert_close(run(model)[0], expected)
    with pytest.raises(PacelineError, match="cannot force the experts of a qwen3_moe model"):
        routers.replay = torch.zeros(12, 4, dtype=torch.uint8)


@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe", "qwen3_next", "nemotron_h", "jamba"])
def test_a_full_size_model_is_sized_and_checked_without_weights(kind):
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    Routers(model).check_replay()
    dims, named = ModelDims.of(config.to_dict()), list(model.named_parameters())
    assert dims.expert_parameters == sum(p.numel() for name, p in named if ".experts." in name)
    assert dims.parameters == pytest.approx(model.num_parameters(), rel=0.01)


@pytest.mark.parametrize(
    ("config", "values"),
    [
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 8 * 576),  # No rank splits a latent.
        ({"full_attention_interval": 4}, 2 * 32),
        ({"hybrid_override_pattern": "MEM*EM-*"}, 2 * 32),
        ({"layer_types": ["conv"] * 5 + ["full_attention"] * 3}, 3 * 32),
        ({"num_kv_shared_layers": 3}, 5 * 32),
    ],
)
def test_the_kv_cache_counts_only_what_attention_keeps(config, values):
    shape = {"num_hidden_layers": 8, "num_attention_heads": 4, "head_dim": 8}
    assert ModelDims.of(shape | config).kv_values(ParallelConfig(tensor=2)) == values
