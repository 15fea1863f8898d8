import pytest
import torch

from paceline.torch_utils.devices import expandable_segments

pytestmark = pytest.mark.gpu

MIB = 1 << 20


@pytest.fixture(autouse=True)
def default_allocator(monkeypatch):
    for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        monkeypatch.delenv(name, raising=False)
    torch.cuda.empty_cache()


def cached_for_rising_sizes():
    before = torch.cuda.memory_reserved()
    for size in range(400, 500, 20):
        torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
    return (torch.cuda.memory_reserved() - before) // MIB


def test_rising_sizes_share_their_memory_and_later_tensors_can_go_over_ipc():
    with expandable_segments():
        assert cached_for_rising_sizes() < 600
    later = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    (segment,) = (
        one
        for one in torch.cuda.memory_snapshot()
        if 0 <= later.data_ptr() - one["address"] < one["total_size"]
    )
    assert not segment["is_expandable"]


def test_the_users_allocator_settings_are_left_alone(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")
    with expandable_segments():
        assert cached_for_rising_sizes() > 1000
