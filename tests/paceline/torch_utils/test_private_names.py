"""Each private torch name that the source uses exists, even those that only a GPU reaches."""

import operator
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import paceline

ROOT = Path(paceline.__file__).parents[1]
PACKAGES = "paceline", "refit", "rollout_svc", "trainer_svc"
SOURCE = "".join(path.read_text() for name in PACKAGES for path in (ROOT / name).rglob("*.py"))
SPELLED_OUT = set(re.findall(r"\btorch\.((?:\w+\.)*_[A-Za-z]\w*(?:\.\w+)*)", SOURCE))
THROUGH_OBJECTS = {
    "UntypedStorage._share_cuda_",
    "distributed.ProcessGroupGloo._Options._devices",
    "distributed.ProcessGroupGloo._Options._timeout",
}
if dist.is_nccl_available():
    THROUGH_OBJECTS.add("distributed.ProcessGroupNCCL.Options._timeout")


def test_the_search_finds_private_names():
    assert "ops.aten._flash_attention_forward" in SPELLED_OUT


@pytest.mark.parametrize("name", sorted(SPELLED_OUT | THROUGH_OBJECTS))
def test_torch_has_the_private_name(name):
    operator.attrgetter(name)(torch)
