"""Reading the initial model block by block, against `from_pretrained`."""

import pytest
import torch

from paceline.errors import PacelineError
from paceline.models import hf
from paceline.models.blocks import Block
from paceline.models.initial_blocks import InitialBlocks, load_in_blocks
from paceline.models.loading import InitialWeights
from tests.support.models import DEVICE, configure, rewrite_tensors, save_tiny_model
from tests.test_family_contract import FAMILIES, save

QUICK = "gemma4", "mixtral", "nemotron_h"
STACKED = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    "kind", [pytest.param(one, marks=[] if one in QUICK else pytest.mark.slow) for one in FAMILIES]
)
def test_every_tensor_is_as_transformers_loads_it(tmp_path, kind):
    spec = configure(save(tmp_path, kind), model={"dtype": "bfloat16"})[1]
    models = load_in_blocks(spec, DEVICE, lambda m: m, Block.whole), hf.load_model(spec, DEVICE)
    found, expected = (dict(m.named_parameters()) | dict(m.named_buffers()) for m in models)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all(found[name].requires_grad == one.requires_grad for name, one in expected.items())


def test_a_rank_reads_only_its_own_experts(models, monkeypatch):
    spec, names, read = configure(models("qwen3_moe"))[1], [], InitialWeights.read
    monkeypatch.setattr(InitialWeights, "read", lambda *a: names.append(a[1]) or read(*a))
    whole = hf.load_model(spec, DEVICE).get_parameter(STACKED).detach()
    block = Block.whole(STACKED, torch.zeros_like(whole)).narrow(0, 2, 1).narrow(1, 24, 16)
    InitialBlocks(spec).fill(block)
    assert torch.equal(block.values, whole[2:3, 24:40])
    assert len(names) == 2 and all(".1.mlp.experts.2." in name for name in names)


@pytest.mark.parametrize("lost", ["experts.1.up_proj", "experts.3.", "up_proj"])
def test_files_that_lack_a_part_of_the_experts_are_refused(tmp_path, lost):
    save_tiny_model(tmp_path, "qwen3_moe")
    rewrite_tensors(tmp_path, lambda all_: [all_.pop(name) for name in list(all_) if lost in name])
    with pytest.raises(PacelineError, match=r"lack .*experts\.gate_up_proj in the config's shape"):
        load_in_blocks(configure(tmp_path)[1], DEVICE, lambda m: m, Block.whole)
