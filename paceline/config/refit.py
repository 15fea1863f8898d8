"""Defines the settings of weight sync."""

from typing import Literal

from paceline.config.base import Count, Positive, Section

Transport = Literal["auto", "nccl", "gloo", "ipc", "grpc"]


class RefitConfig(Section):
    transport: Transport = "auto"
    """What carries the weight sync. `auto` takes CUDA IPC on a shared GPU, NCCL between GPUs, gloo
    between CPUs, else gRPC."""
    bucket_mib: Count = 256
    """Weights are sent in buckets of this size."""
    delta: Literal["auto", "never"] = "auto"
    """`auto` sends only what changed, when that is faster."""
    stage: Literal["auto", "always", "never"] = "auto"
    """Whether a replica receives into a spare copy on its GPUs. `auto` does if that takes up to a
    quarter of each, unless it takes turns. Otherwise a replica of one rank receives into its model
    while it pauses, and one of several into host memory."""
    timeout: Positive = 60
    """Seconds without progress after which a transfer is aborted."""
