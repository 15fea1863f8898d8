"""The probe that decides between the packed, paged path and the padded one."""

import pytest
import torch
import transformers
from transformers.models.lfm2 import modeling_lfm2

from paceline.models import probe as probing
from paceline.models.packed import cache
from paceline.models.probe import probe
from paceline.models.spec import ModelSpec
from tests.support.models import KINDS, SHAPE

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}


@pytest.fixture(autouse=True)
def forget_paths(monkeypatch):
    monkeypatch.setattr(probing, "_PATHS", {})


def path_of(kind, max_length=512, shape=SHAPE, **settings):
    config = transformers.AutoConfig.for_model(kind, **shape | settings)
    return probe(ModelSpec(None, config, None, torch.float32, max_length))


def test_it_takes_one_thread_and_gives_the_others_back():
    seen = set()
    torch.set_num_threads(2)
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.add(torch.get_num_threads())
    )
    try:
        assert path_of("llama").is_packed
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        hook.remove()
        torch.set_num_threads(1)


def test_a_state_that_runs_on_into_the_next_sequence_is_noticed():
    path = path_of("jamba", **KINDS["jamba"])
    assert "leaks into the next" in str(path)
    assert path.pads and path.uses_cache and path.chunks_logits


def test_a_convolution_that_is_not_routed_is_noticed(monkeypatch):
    assert path_of("lfm2", **KINDS["lfm2"]).is_packed

    def convolve(x, weight, *_, **__):
        out = torch.conv1d(x, weight[:, None], padding=weight.shape[1] - 1, groups=len(weight))
        return out[..., : x.shape[2]]

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", convolve)
    assert "leaks into the next" in path_of("lfm2", 511, **KINDS["lfm2"]).failure


def test_wrong_decoding_is_noticed(monkeypatch):
    monkeypatch.setattr(cache, "scan_step", lambda inputs, *_: inputs.v)
    assert "decodes wrongly" in path_of("qwen3_5_text", **KINDS["qwen3_5"]).failure


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama4_text", {"attention_chunk_size": 256, "floor_scale": 256, "head_dim": 32}),
        ("phi3", {"original_max_position_embeddings": 256, "rope_parameters": LONG_ROPE}),
    ],
)
def test_what_long_sequences_alone_reach_counts_if_a_run_allows_them(kind, settings):
    assert not path_of(kind, 512, **settings).is_packed
    assert path_of(kind, 256, **settings).is_packed


def test_padding_is_not_used_where_it_would_change_the_rotary_frequencies():
    settings = {"original_max_position_embeddings": 256, "rope_parameters": LONG_ROPE}
    path = path_of("phi3", **settings)
    assert path.uses_cache and not path.pads


@pytest.mark.slow
def test_a_model_whose_layers_differ_in_their_kv_heads_is_probed():
    sizes = {"hidden_size": 5376, "num_attention_heads": 32, "num_key_value_heads": 16}
    sizes |= {"num_global_key_value_heads": 4, "attention_k_eq_v": True, "num_hidden_layers": 12}
    assert path_of("gemma4_text", 12288, shape=sizes, hidden_size_per_layer_input=0).is_packed


def test_the_probe_draws_nothing_from_torchs_generator():
    before = torch.get_rng_state()
    assert path_of("qwen3_moe", **KINDS["qwen3_moe"]).is_packed
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["deepseek_v3", "gpt_oss", "qwen3_next", "falcon_h1", "gemma4_text"]
)
def test_a_model_of_full_size_is_probed_without_its_weights(kind):
    assert path_of(kind, 12288, shape={}).is_packed  # The first has 671 billion parameters.
