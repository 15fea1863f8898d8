import torch

from paceline.torch_utils import offload
from tests.support.models import DEVICE


def test_a_buffer_comes_back_whole_under_its_views_and_its_zeros_take_no_room(monkeypatch):
    monkeypatch.setattr(offload, "_PIECE_BYTES", 16)
    values = torch.tensor([1, 2, 3, 4, 0, 0, 0, 0, 0, -0.0, 0, 0, 5])
    buffer = values.to(DEVICE, copy=True)
    views = [buffer[:3], buffer[3:]]
    offloader = offload.Offloader(lambda: views)
    offloader.offload()
    assert buffer.untyped_storage().nbytes() == 0
    assert [copy is None for copy in offloader._offloaded[0][2]] == [False, True, False, False]
    offloader.restore()
    assert torch.equal(torch.cat(views).cpu().view(torch.int32), values.view(torch.int32))
