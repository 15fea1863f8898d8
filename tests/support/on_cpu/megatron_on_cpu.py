"""Megatron-Core takes CUDA for granted in its bookkeeping. This points that at the CPU."""

import contextlib
import functools
import sys
from unittest import mock


class _Trigger:
    """Patches only the processes that really import Megatron."""

    def find_spec(self, name, path=None, target=None):
        if name == "megatron.core":
            sys.meta_path.remove(self)
            _patch()


def patch_on_import():
    sys.meta_path.insert(0, _Trigger())


def _patch():
    import torch

    def without_cuda(factory):
        @functools.wraps(factory)
        def make(*args, pin_memory=None, **options):
            if "cuda" in str(options.get("device")):
                options["device"] = "cpu"
            return factory(*args, **options)

        return make

    for name in "tensor", "zeros", "ones", "empty":
        setattr(torch, name, without_cuda(getattr(torch, name)))

    real_type = torch.Tensor.type

    def type_name(tensor, *args, **options):
        """Megatron's optimizers tell dtypes apart by names such as torch.cuda.FloatTensor."""
        result = real_type(tensor, *args, **options)
        asker = sys._getframe(1).f_globals["__name__"]
        if isinstance(result, str) and asker.startswith("megatron"):
            return result.replace("torch.", "torch.cuda.")
        return result

    torch.Tensor.type = type_name
    torch.Tensor.cuda = lambda tensor, *args, **options: tensor
    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.current_stream = lambda device=None: mock.Mock()
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
