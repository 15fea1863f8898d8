"""Megatron-Core takes CUDA for granted in its bookkeeping. This points that at the CPU."""

import collections
import contextlib
import functools
import importlib
import sys


class _Trigger:
    """Patches only the processes that really import Megatron."""

    def find_spec(self, name, path=None, target=None):
        if name == "megatron.core":
            sys.meta_path.remove(self)
            _patch()
            _patch_megatron()
            return sys.modules[name].__spec__
        return None


def patch_on_import():
    # An xdist worker gets here twice: from sitecustomize, and from conftest.py.
    if not any(isinstance(finder, _Trigger) for finder in sys.meta_path):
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

    # `with torch.device(...)` knows the factories by identity, and must learn the real ones.
    importlib.import_module("torch.utils._device")._device_constructors()
    for name in "tensor", "zeros", "ones", "empty", "full", "arange", "empty_like", "zeros_like":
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
    idle_streams()
    torch.cuda.nvtx._nvtx = _Idle()
    torch.cuda.memory_stats = lambda device=None: collections.defaultdict(int)
    torch.cuda.set_device = lambda device: None

    real_exchange = torch.distributed.all_to_all_single

    def exchange(*args, **options):
        """Megatron turns the sizes into lists only as it moves them off a GPU."""
        listed = {k: v.tolist() for k, v in options.items() if "sizes" in k and torch.is_tensor(v)}
        return real_exchange(*args, **options | listed)

    torch.distributed.all_to_all_single = exchange


def idle_streams():
    """Also to be called after vLLM has started, which puts in its own, with fewer methods."""
    import torch

    torch.cuda.Stream = torch.cuda.Event = _Idle
    torch.cuda.current_stream = torch.cuda.default_stream = _Idle
    torch.cuda.stream = lambda stream: contextlib.nullcontext()


def _patch_megatron():
    from megatron.core.inference import communication_utils
    from megatron.core.inference.contexts import dynamic_context
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = random._set_cuda_rng_state = lambda *args, **options: None
    communication_utils._is_cuda = lambda tensor: None
    dynamic_context.triton_append_key_value_cache = None  # It falls back to torch.


class _Idle:
    """A stream or an event, on a device that is never behind."""

    def __init__(self, *args, **options):
        pass

    def __getattr__(self, name):
        return lambda *args, **options: 0 if name == "elapsed_time" else self
