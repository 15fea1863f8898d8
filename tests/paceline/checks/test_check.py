"""`paceline check`, with faults put into the machine that it sees."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest
import yaml
from typer.testing import CliRunner

from paceline import extras
from paceline.cli.commands import app
from paceline.errors import PacelineError
from tests.conftest import ROOT

CLUSTER = (
    "trainer.backend=megatron trainer.ranks=8 trainer.listen=0.0.0.0:0 rollout.engine=vllm "
    "rollout.tensor_parallel=2 rollout.nodes=2 refit.transport=nccl"
)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Sets what it prints. At first that is nothing."""
    (program := tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda text: program.write_text(f"#!/bin/sh\necho '{text}'\n")


@pytest.fixture
def check(project, nvidia_smi):
    """Returns the warnings."""

    def check(overrides=""):
        arguments = ["check", str(project.path), *overrides.split()]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert "each GPU needs about" in result.stdout and "is fine: 12 prompts" in result.stdout
        return result.stderr

    return check


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package look installed."""

    def install(name, version):
        (folder := tmp_path / f"site/{name.replace('-', '_')}-{version}.dist-info").mkdir(
            parents=True
        )
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)

    return install


@pytest.fixture
def llama(project):
    """Names a model of 6.74 billion parameters, which has only its config."""
    sizes = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    sizes |= {"intermediate_size": 11008, "vocab_size": 32000, "model_type": "llama"}
    (project.root / "config.json").write_text(json.dumps(sizes))
    return f"model.name={project.root}"


def leave_free(monkeypatch, size):
    usage = shutil.disk_usage("/")._replace(free=size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def test_a_sound_machine_gets_no_warning(check, monkeypatch):
    leave_free(monkeypatch, 2 << 30)
    assert check() == ""


@pytest.mark.parametrize("key", ["trainer.listen", "trainer.prometheus"])
def test_a_taken_port(check, key):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        override = f"{key}=127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(PacelineError, match=f"{key}: cannot listen on .*: Address already in"):
            check(override)
    assert key not in check(override)


def test_dockers_64_mb_of_shared_memory_get_a_warning(check, monkeypatch):
    leave_free(monkeypatch, 64 << 20)
    assert "warning: /dev/shm has only 64 MiB free" in check()


def test_the_compose_file_gives_more_shared_memory(check, monkeypatch):
    for service in yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"].values():
        leave_free(monkeypatch, int(service["shm_size"].removesuffix("gb")) << 30)
        assert "/dev/shm" not in check()


def test_a_model_too_big_for_its_gpus_or_one_that_cannot_be_split(check, llama, nvidia_smi):
    nvidia_smi("\n".join(f"{n}, GPU-{n}, 81920, 0, 580.65.06" for n in range(8)))
    alone = re.search(r"the trainer needs about (\d+).* that has 80.0 GiB", check(llama))
    assert int(alone[1]) > 6.74e9 * 16 / 2**30  # Weights, gradients and two moments.
    assert "of a GPU" not in check(f"{llama} trainer.ranks=8")
    with pytest.raises(PacelineError, match="does not divide the model's 32 attention heads"):
        check(f"{llama} rollout.engine=vllm rollout.tensor_parallel=3")


def test_a_disk_too_small_for_the_checkpoints(check, project, llama, monkeypatch):
    leave_free(monkeypatch, 200 << 30)
    model = f"{llama} grpo.steps=1000"
    # Three checkpoints of 12 bytes a parameter, and a model of 4.
    assert "200.0 GiB free, and the checkpoints and the final model take about 251" in check(model)
    assert "run.dir" not in check(f"{model} run.keep_checkpoints=1")
    with pytest.raises(PacelineError, match="not a folder that you can write to"):
        check(f"run.dir={project.path}/run")


def test_gpus_that_are_too_few_or_busy(check, nvidia_smi, monkeypatch):
    nvidia_smi("0, GPU-a, 81920, 40960, 580.65.06\n1, GPU-b, [N/A], [N/A], 580.65.06")
    assert "GPU 0 has 40.0 GiB of 80.0 GiB in use" in (warnings := check("trainer.ranks=2"))
    assert "needs 2 GPUs" not in warnings
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b")
    assert "the trainer needs 2 GPUs, and this machine shows 1" in check("trainer.ranks=2")


def test_a_driver_older_than_torchs_cuda(check, nvidia_smi):
    import torch

    nvidia_smi("0, GPU-a, 81920, 0, 470.57.02")
    if torch.version.cuda:
        with pytest.raises(PacelineError, match=f"CUDA {torch.version.cuda[:2]}, .* not 470"):
            check()
    else:
        assert "not built for CUDA" in check()


def test_clashing_nccl_wheels(check, install, nvidia_smi):
    install("nvidia-nccl-cu12", "2.28.9")
    install("nvidia-nccl-cu13", "2.28.9")
    assert "nvidia-nccl-cu12 and nvidia-nccl-cu13 write the same" in check()
    nvidia_smi("0, GPU-a, 81920, 0, 580.65.06")
    with pytest.raises(PacelineError, match="write the same"):
        check()


def test_versions_that_do_not_match(check, install):
    install("vllm", "0.11.0")
    install("grpcio", "1.60.0")
    assert "paceline needs vllm==0.26.0, not 0.11.0" in (warnings := check())
    assert "paceline needs grpcio>=1.80, not 1.60.0" in warnings


def test_a_clusters_config_passes_on_a_bare_login_node(check, nvidia_smi, monkeypatch):
    monkeypatch.setattr(extras, "is_installed", lambda package: False)
    warnings = check(CLUSTER)
    for text in "shows none", "backend=megatron, but", "engine=vllm, but", "not a loopback address":
        assert text in warnings
    nvidia_smi("0, GPU-a, 81920, 0, 580.65.06")
    with pytest.raises(PacelineError, match="backend=megatron, but it is not installed"):
        check("trainer.backend=megatron")
    assert "backend=megatron, but" in check("trainer.backend=megatron slurm.partition=gpu")


def test_containers_share_out_the_gpus(nvidia_smi, tmp_path):
    def claim(count):
        show = "sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES"; read -r line'
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        env = os.environ | {"CLAIMS": str(tmp_path)}
        process = subprocess.Popen([ROOT / "deploy/claim-gpus.sh", count, *show], env=env, **pipes)
        return process, process.stdout.readline().decode().strip()

    nvidia_smi("GPU-a\nGPU-b\nGPU-c\nGPU-d")
    (first, one), (second, two), (refused, none) = claim("1"), claim("2"), claim("2")
    assert (one, two, none) == ("GPU-a", "GPU-b,GPU-c", "")
    assert b"needs 2 GPUs, and 1 are free" in refused.communicate(timeout=30)[1]
    first.kill()
    first.communicate(timeout=30)
    last, freed = claim("2")
    assert freed == "GPU-a,GPU-d"
    for process in second, last:
        process.communicate(timeout=30)


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("lfm2", "the fast path"),
        ("jamba", "the slow path, in padded batches, as one sequence leaks"),
    ],
)
def test_the_path_that_a_model_will_take_is_named(project, models, kind, path):
    result = CliRunner().invoke(app, ["check", str(project.path), f"model.name={models(kind)}"])
    assert f"this {kind} model takes {path}" in result.stdout
