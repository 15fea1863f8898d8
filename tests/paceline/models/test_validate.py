"""Settings that could not work with a model, refused from its config.json alone."""

import json
import logging
import os
import re

import pytest
import torch
from typer.testing import CliRunner

from paceline.checks.gpus import Gpu
from paceline.cli.commands import app
from paceline.config import load_config
from paceline.distributed.process_group import Network
from paceline.errors import PacelineError
from paceline.launch.placement import place
from paceline.launch.resources import fit_to_gpus, shares_gpu
from paceline.models.dims import ModelDims
from paceline.models.memory import GIB, estimate
from paceline.models.validate import check_fit
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.runner import EngineRunner
from tests.conftest import ROOT
from tests.support.models import DEVICE, configure

EXAMPLES = ROOT / "examples"
SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"


def qwen(*sizes, **more):
    """The sizes that the published models have."""
    usual = {"model_type": "qwen2", "vocab_size": 151_936, "max_position_embeddings": 32_768}
    return usual | dict(zip(SIZES.split(), sizes, strict=True)) | more


SMALL = qwen(28, 1536, 8960, 12, 2, tie_word_embeddings=True)
MEDIUM = qwen(28, 3584, 18_944, 28, 4, vocab_size=152_064)
SPARSE = qwen(48, 2048, 6144, 32, 4, model_type="qwen3_moe", head_dim=128, num_experts=128)
SPARSE |= {"num_experts_per_tok": 8, "moe_intermediate_size": 768}
GPT_OSS = qwen(24, 2880, 2880, 64, 8, model_type="gpt_oss", vocab_size=201_088, head_dim=64)
GPT_OSS |= {"num_local_experts": 32, "num_experts_per_tok": 4}
NANO = qwen(52, 2688, 1856, 32, 2, model_type="nemotron_h", vocab_size=131_072, head_dim=128)
NANO |= {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", "mlp_hidden_act": "relu2"}
NANO |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
NANO |= {"moe_shared_expert_intermediate_size": 3712, "mamba_num_heads": 64, "mamba_head_dim": 64}


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (SMALL, "trainer.tensor_parallel=8", "12 attention heads"),
        (SMALL, "trainer.tensor_parallel=4", "2 KV heads"),
        (SMALL, "trainer.pipeline_parallel=29", "28 layers"),
        (SMALL, "trainer.expert_parallel=2", "needs a model with experts"),
        (SMALL, "trainer.tensor_parallel=2 trainer.ranks=3", "a multiple of 2"),
        (SMALL, "trainer.router_replay=true", "needs a model with experts"),
        (SMALL, "rollout.engine=megatron rollout.tensor_parallel=4", "2 KV heads"),
        (SMALL, "rollout.engine=vllm rollout.kv_cache_gib=0.01", "cannot hold one sequence"),
        (SMALL, "rollout.engine=megatron rollout.max_batch_tokens=512", "in one step"),
        (
            SMALL,
            "rollout.engine=vllm rollout.kv_cache_gib=1 rollout.max_batch_tokens=100000",
            "could never apply",
        ),
        (SMALL, "rollout.buffer_guaranteed_fraction=0.1", "retired: use rollout.max_running"),
        (SMALL, "rollout.engine_args={unified_memory_level:1}", "retired: use rollout.colocate"),
        (SMALL, "rollout.engine=vllm rollout.engine_args={dtype:half}", "decided by model.dtype"),
        (SPARSE, "trainer.expert_parallel=3", "128 experts"),
        (SPARSE, "trainer.router_dtype=bfloat16", "must be float32"),
    ],
)
def test_what_could_not_work_is_refused_with_its_cause(project, model, settings, cause):
    overrides = [one.replace(":", ": ") for one in settings.split()]
    with pytest.raises(PacelineError, match=cause):
        check_fit(
            load_config(project.path, ["trainer.backend=auto", "rollout.engine=auto", *overrides]),
            model,
        )


@pytest.mark.parametrize(
    ("name", "model", "billions"),
    [
        ("1.5b-8-gpus", SMALL, 1.54),
        ("7b-two-nodes", MEDIUM, 7.62),
        ("30b-a3b", SPARSE, 30.53),
        ("gpt-oss-20b", GPT_OSS, 20.91),
        ("nemotron-3-nano", NANO, 31.45),  # Of 31.58: the estimate leaves out Mamba's B and C.
    ],
)
def test_each_large_example_passes_the_check_and_fits_an_80_gb_gpu(tmp_path, name, model, billions):
    assert ModelDims.of(model).parameters / 1e9 == pytest.approx(billions, abs=0.01)
    (tmp_path / "config.json").write_text(json.dumps(model))
    arguments = [
        str(EXAMPLES / f"{name}.yaml"),
        f"model.name={tmp_path}",
        f"run.dir={tmp_path}/run",
    ]
    result = CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)
    assert "is fine" in result.output
    needs = re.search(r"about ([\d.]+) GiB for the trainer, and at least ([\d.]+)", result.output)
    assert max(map(float, needs.groups())) < 72


@pytest.mark.parametrize(
    ("settings", "gpus", "trainer", "replicas", "shared", "time_shared"),
    [
        ("trainer.ranks=2 rollout.replicas=2", 4, "01", ["2", "3"], False, False),
        ("rollout.replicas=2", 2, "0", ["1", "1"], True, False),
        ("rollout.tensor_parallel=2", 2, "0", ["01"], True, False),
        ("", 1, "0", ["0"], True, False),
        ("trainer.micro_batch_tokens=32768", 1, "0", ["0"], True, False),
        ("trainer.micro_batch_tokens=32768 trainer.recompute=false", 1, "0", ["0"], False, True),
        ("rollout.colocate=turns trainer.ranks=2 rollout.replicas=2", 4, "01", "01", False, True),
    ],
)
def test_replicas_get_their_own_gpus_or_share_them_or_take_turns(
    project, settings, gpus, trainer, replicas, shared, time_shared
):
    (project.root / "config.json").write_text(json.dumps(SMALL))
    project.set({"model.name": str(project.root), "rollout.engine": "auto"})
    config = load_config(project.path, settings.split())
    processes = place(config, gpus, one_node=True)
    assert ["".join(map(str, process.gpus)) for process in processes] == [trainer, *replicas]
    assert (
        fit_to_gpus(config, processes, [Gpu("", 80 * GIB)] * gpus).rollout.time_shared
        == time_shared
    )
    assert shares_gpu(processes[1], processes, time_shared) == shared


@pytest.mark.parametrize(
    ("sizes", "settings", "recomputes", "time_shared"),
    [
        ((28, 1536, 8960, 12, 2), "", False, False),
        ((48, 5120, 13824, 40, 8), "", True, False),
        ((48, 5120, 13824, 40, 8), "trainer.recompute=false", False, True),
        ((56, 5120, 13824, 40, 8), "rollout.engine=vllm", True, True),
        ((64, 5120, 27648, 40, 8), "", True, True),  # A replica's own copy would not fit at first.
    ],
)
def test_lora_shares_one_gpu_with_no_key_but_its_rank(
    project, sizes, settings, recomputes, time_shared
):
    config = fitted(project, qwen(*sizes), f"lora.rank=32 {settings}")
    assert (config.trainer.recompute, config.rollout.time_shared) == (recomputes, time_shared)


def fitted(project, model, settings="", gpus=1, gib=79, used=(0, 0)):
    (project.root / "config.json").write_text(json.dumps(model))
    project.set({"model.name": str(project.root), "rollout.engine": "auto"})
    config = load_config(project.path, settings.split())
    found = [Gpu(str(index), gib * GIB, used[index] * GIB) for index in range(gpus)]
    return fit_to_gpus(config, place(config, gpus, one_node=True), found)


@pytest.mark.parametrize(
    ("settings", "gpus", "gib", "expected"),
    [
        ("", 1, 79, (8192, False, False)),
        ("sampling.max_new_tokens=4096", 1, 79, (8192, "long", False)),
        ("", 1, 70, (4096, "long", False)),
        ("", 2, 70, (8192, False, False)),  # The replica has a GPU of its own.
        ("trainer.micro_batch_tokens=8192", 1, 70, (8192, True, False)),
        ("", 1, 45, (4096, "long", True)),
        ("", 1, 24, (4096, True, True)),
    ],
)
def test_the_learner_takes_the_fastest_sizes_that_fit(project, settings, gpus, gib, expected):
    config = fitted(project, SMALL, settings, gpus, gib)
    found = config.trainer.micro_batch_tokens, config.trainer.recompute, config.rollout.time_shared
    assert found == expected


@pytest.mark.parametrize(
    ("used", "expected"),
    [
        ((8,), (4096, "long", False)),
        ((40,), (4096, True, False)),
        ((40, 0), (4096, True, False)),
        ((0, 40), (8192, False, False)),  # That GPU is the replica's.
    ],
)
def test_the_learner_leaves_other_programs_their_memory(project, used, expected):
    config = fitted(project, SMALL, gpus=len(used), used=used)
    found = config.trainer.micro_batch_tokens, config.trainer.recompute, config.rollout.time_shared
    assert found == expected


def test_the_estimate_is_near_the_headlines_peak_on_an_h100(project):
    memory = estimate(fitted(project, SMALL), ModelDims.of(SMALL), 2560)
    assert memory.side_by_side(1, 81_559 << 20) / GIB == pytest.approx(72.9, rel=0.03)


@pytest.mark.parametrize("colocated", [False, True])
@pytest.mark.parametrize("spans_nodes", [False, True])
def test_nvls_is_off_for_a_replica_on_several_nodes_colocated_or_not(
    monkeypatch, caplog, colocated, spans_nodes
):
    monkeypatch.setattr(os, "environ", {"NCCL_CUMEM_ENABLE": "0"})
    with caplog.at_level(logging.INFO):
        Network("test", False, colocated, spans_nodes).prepare()
    assert os.environ.get("NCCL_NVLS_ENABLE") == ("0" if spans_nodes else None)
    assert ("NCCL_NVLS_ENABLE=0" in caplog.text) == spans_nodes
    assert os.environ["NCCL_CUMEM_ENABLE"] == "0" and "ENABLE=0 (yours)" in caplog.text


@pytest.mark.parametrize(
    ("kind", "rollout", "cause"),
    [
        ("qwen3", {"engine": "vllm", "quantization": "mxfp8"}, "mxfp8 needs a Blackwell GPU"),
        ("gemma", {"engine": "megatron"}, "the gemma architecture: use rollout.engine"),
        ("qwen3", {"engine": "vllm", "tensor_parallel": 3}, "4 attention heads"),
    ],
)
def test_an_engine_refuses_before_it_loads(models, monkeypatch, kind, rollout, cause):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    config, spec = configure(models(kind), rollout=rollout)
    with pytest.raises(PacelineError, match=cause):
        EngineRunner(EngineConfig(config.rollout, spec, DEVICE)).started.result(60)
