import importlib.util
import os
import random
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[1]

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    GRPC_ENABLE_FORK_SUPPORT="0",
    GRPC_VERBOSITY="NONE",
    HF_HUB_OFFLINE="1",
    NVIDIA_TF32_OVERRIDE="0",  # Convolutions in float32 would have ten bits.
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    VLLM_NO_USAGE_STATS="1",
)
paths = [ROOT]
if not torch.cuda.is_available():
    os.environ.update(TORCHDYNAMO_DISABLE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    paths.append(ROOT / "tests/support/on_cpu")
    sys.path.append(str(paths[-1]))
    importlib.import_module("megatron_on_cpu").patch_on_import()
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [*map(str, paths), os.getenv("PYTHONPATH")])
)
torch.set_num_threads(1)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests/e2e"):
            item.add_marker("e2e")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    # Otherwise a test's draws would depend on which tests its worker ran before.
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    if {"megatron_on_cpu", "megatron.core"} <= sys.modules.keys():
        sys.modules["megatron_on_cpu"].idle_streams()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the folder of a tiny model, by kind."""
    from tests.support.models import save_tiny_model

    root = tmp_path_factory.mktemp("models")

    def get(kind="qwen3"):
        if not (root / kind).exists():
            save_tiny_model(root / kind, kind)
        return root / kind

    return get


@pytest.fixture
def project(tmp_path, models):
    from tests.support.project import Project

    project = Project(tmp_path, models())
    yield project
    project.close()
