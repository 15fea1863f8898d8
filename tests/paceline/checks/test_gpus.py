"""Made-up inventories of GPUs, under each way to name them."""

import pytest

from paceline.checks.gpus import Gpu, select

INVENTORY = {"GPU-ab12": Gpu("0", 80), "GPU-ab34": Gpu("1", 40), "GPU-cd56": Gpu("2", 20)}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (None, {"0": 80, "1": 40, "2": 20}),
        ("2, 0", {"2": 20, "0": 80}),
        ("GPU-cd,GPU-ab34", {"GPU-cd": 20, "GPU-ab34": 40}),
        ("1,2,3,4", {"1": 40, "2": 20}),
        ("0,-1,1", {"0": 80}),
        ("GPU-ab,2", {}),
        ("", {}),
        ("NoDevFiles", {}),
        ("MIG-1,MIG-2", {"MIG-1": 0, "MIG-2": 0}),
    ],
)
def test_only_what_cuda_would_show_is_given_out(names, expected):
    assert [(gpu.name, gpu.memory) for gpu in select(INVENTORY, names)] == list(expected.items())


def test_without_nvidia_smi_the_names_are_believed():
    assert [gpu.name for gpu in select({}, "3,GPU-a,-1,4")] == ["3", "GPU-a"]
