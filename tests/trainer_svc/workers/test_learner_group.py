"""A trainer of several real processes, against one rank."""

import pytest
import safetensors.torch
import torch

from paceline.config.refit import RefitConfig
from paceline.models.hf import named_weights
from paceline.models.megatron.weight_map import Split, padded_vocabulary, vocabulary_piece
from paceline.models.saving import host_copy, save_index
from refit.plan import Plan
from refit.sender import Sender
from tests.support import receivers
from tests.support.groups import micro_batches, uneven_groups
from tests.support.models import DEVICE, random_model, save_tiny_model
from tests.support.receivers import Gate, at_bucket
from tests.support.steps import distance, restore, saved, start_ranks
from trainer_svc.learners.state_files import STEM

pytestmark = pytest.mark.slow

MEGATRON, FSDP = {"backend": "megatron"}, {"backend": "transformers", "ranks": 2}
LAYOUTS = {
    "tp2": ("qwen2", MEGATRON | {"tensor_parallel": 2}),
    "pp2": ("llama", MEGATRON | {"pipeline_parallel": 2, "recompute": True}),
    "dp2": ("qwen3", MEGATRON | {"ranks": 2}),
    "ep2": ("qwen3_moe", MEGATRON | {"expert_parallel": 2}),
    "tp2-pp2-ep2": (
        "qwen3_moe",
        MEGATRON | {"tensor_parallel": 2, "pipeline_parallel": 2, "expert_parallel": 2},
    ),
    "cp2-pp2-ep2": (
        "qwen3_moe",
        MEGATRON
        | {"context_parallel": 2, "pipeline_parallel": 2, "expert_parallel": 2, "recompute": True},
    ),
    "fsdp2": ("qwen2", FSDP | {"recompute": True}),
    "fsdp2-three-experts": ("mixtral", FSDP),
    "fsdp2-unpacked": ("gemma2", FSDP),
    "lora-fsdp2": ("qwen2", FSDP),
}
SHAPES = {"pp2": {"num_hidden_layers": 3}, "fsdp2-three-experts": {"num_local_experts": 3}}


def train(ranks, seed, chunks=1):
    """Returns the logprobs, the gradient's norm, and the state after the step."""
    all_packs = micro_batches(uneven_groups(seed), 27)
    assert len(all_packs) == 3  # So with two lanes, one is often left without.
    parts = [all_packs] if chunks == 1 else [[micro_batch] for micro_batch in all_packs]
    found = [torch.tensor(one.logprobs) for part in parts for one in ranks.accumulate(part)]
    return torch.cat(found), ranks.step(sum(map(len, found))), saved(ranks)


def round_trip(ranks, folder):
    """Writes a checkpoint and moves on. Returns the state then, and once it is restored."""
    folder.mkdir()
    file_of, crcs = {}, {}
    for files, own in ranks.capture()(folder):
        file_of, crcs = file_of | files, crcs | own
    save_index(folder, file_of, STEM)
    assert not ranks.damage(folder, crcs)
    for name in crcs:  # Each is some rank's to verify.
        assert name in ranks.damage(folder, crcs | {name: crcs[name] ^ 1})
    before = saved(ranks) | host_copy(ranks.weights())
    train(ranks, 1)
    ranks.restore(folder)
    return before, saved(ranks) | host_copy(ranks.weights())


def exercise(folder, trainer, sections, foreign=None):
    ranks = start_ranks(folder, trainer, **sections)
    results, initial = {"export": host_copy(ranks.weights())}, saved(ranks)
    if foreign:
        restore(ranks, foreign)  # Into an optimizer that has never stepped.
        results["resumed"] = [train(ranks, seed) for seed in (0, 0)][-1]
    for chunks in 1, 3:
        restore(ranks, initial)
        ranks.offload()
        results[chunks] = train(ranks, 0, chunks)
    results["trained"] = host_copy(ranks.weights())
    results["round trip"] = round_trip(ranks, folder.parent / "checkpoint")
    ranks.workers.close()
    return results


def of_kind(state, slot):
    return {name: tensor for name, tensor in state.items() if name.startswith(f"{slot}/")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_learns_exports_and_resumes_as_one_rank_does(project, tmp_path, layout):
    kind, trainer = LAYOUTS[layout]
    # At TP 2 this vocabulary ends inside rank 1's rows, and padding follows it.
    model = random_model(kind, vocab_size=200, **SHAPES.get(layout, {}))
    folder = save_tiny_model(tmp_path / "model", kind, model)
    sections = {"lora": {"rank": 4}} if "lora" in layout else {"algorithm": {"kl": 0.1}}
    alone = start_ranks(folder, {"backend": "transformers"}, **sections)
    initial = host_copy(alone.weights() if "lora" in layout else named_weights(model))
    logprobs, norm, first = train(alone, 0)
    third = [train(alone, 0) for _ in range(2)][-1][2]

    found = project.call(exercise, folder, trainer, sections, first)
    assert list(found["export"]) == list(initial)
    assert all(torch.equal(found["export"][name], tensor) for name, tensor in initial.items())
    for chunks in 1, 3:
        assert torch.allclose(found[chunks][0], logprobs, atol=1e-4)
        assert found[chunks][1] == pytest.approx(norm, rel=1e-4)
        assert distance(of_kind(found[chunks][2], "exp_avg"), of_kind(first, "exp_avg")) < 2e-4

    # Megatron's own checkpoints leave all parameters on one step count, which then races ahead.
    resumed = found["resumed"][2]
    assert resumed["updates"] == 3
    moved = [
        {name: state[name] - tensor for name, tensor in of_kind(first, "weights").items()}
        for state in (resumed, third)
    ]
    assert distance(*moved) < 2e-2

    torch.testing.assert_close(*found["round trip"], rtol=0, atol=0)
    files = map(safetensors.torch.load_file, (tmp_path / "checkpoint").glob("*.safetensors"))
    shares = [sum(tensor.numel() for tensor in file.values()) for file in files]
    assert sum(shares) == sum(tensor.numel() for tensor in first.values())
    assert max(shares) < 1.6 * sum(shares) / len(shares) < sum(shares)
    alone.restore(tmp_path / "checkpoint")
    assert distance(host_copy(alone.weights()), found["trained"]) < 1e-6


def test_padding_of_the_vocabulary_belongs_to_no_tensor():
    rows = padded_vocabulary(151_936, 2) // 2
    assert (2 * rows, rows % 128) == (152_064, 0)
    export = torch.zeros(151_936, 1)
    for rank in 0, 1:
        piece = vocabulary_piece("lm_head.weight", 151_936, Split(rank, 2))
        piece.store(torch.arange(rank * rows, (rank + 1) * rows)[:, None].float(), export)
    assert torch.equal(export[:, 0], torch.arange(151_936.0))


async def refit_past_a_slow_receiver(folder):
    """Returns what was trained at each version, and what a prompt and a slow receiver got."""
    ranks = start_ranks(folder, MEGATRON | {"expert_parallel": 2})
    plan = Plan.of(ranks.weights(), 1 << 16)
    rig, trained, got = receivers.Rig(), [], []
    rig.sender = Sender("run", plan, DEVICE, RefitConfig(), ranks.store(plan, DEVICE, None))
    shapes = {name: tuple(tensor.shape) for name, tensor in ranks.weights()}
    sinks = [await rig.add(name, "grpc", shapes=shapes) for name in ("prompt", "slow")]
    gate = Gate()
    sinks[1].meddle = at_bucket(2, gate)
    for rig.version in 0, 1:
        trained.append(host_copy(ranks.weights()))
        await rig.sender.publish(rig.version, ranks.weights)
        await rig.reach("prompt")
        got.append(sinks[0].weights)
        await receivers.until(gate.reached.is_set)
        train(ranks, 0)  # Collectives, while the slow one is half-way through version 0.
    gate.opened.set()
    await rig.reach()
    return trained, got, sinks[1].weights


def test_a_slow_receiver_holds_no_rank_up_and_experts_arrive_in_order(project, tmp_path):
    model, name = random_model("qwen3_moe"), "model.layers.1.mlp.experts.down_proj"
    model.get_parameter(name).data[:] = torch.arange(4.0)[:, None, None]
    folder = save_tiny_model(tmp_path / "model", "qwen3_moe", model)
    trained, got, late = project.call(refit_past_a_slow_receiver, folder)
    assert [expert.unique().tolist() for expert in got[0][name]] == [[0], [1], [2], [3]]
    assert distance(trained[1], trained[0]) > 1e-3
    for found, expected in zip([*got, late], [*trained, trained[1]], strict=True):
        receivers.assert_identical(found, expected)
