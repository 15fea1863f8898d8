"""Allocates large buffers in host memory, for a GPU to copy to and from."""

import weakref

import torch
from torch import Tensor


def zeroed_bytes(size: int, home: torch.device, device: torch.device) -> Tensor:
    """Returns a buffer on `home`, which is pinned if that is the host of the GPU `device`.

    torch's own pinned memory is rounded up to a power of two, which could double a model's.
    """
    data = torch.zeros(size, dtype=torch.uint8, device=home)
    if size and home != device:
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        torch.cuda.check_error(runtime.cudaHostRegister(data.data_ptr(), size, 0))
        unpin = weakref.finalize(
            data.untyped_storage(), runtime.cudaHostUnregister, data.data_ptr()
        )
        unpin.atexit = False
    return data
