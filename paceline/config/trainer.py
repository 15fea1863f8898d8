"""Defines the trainer's settings."""

from typing import Annotated, Literal

from pydantic import Field

from paceline.config.base import Count, Name, Natural, NonNegative, Positive, Section, checked
from paceline.config.parallel import ParallelConfig
from paceline.net.address import split_address

Address = Annotated[str, checked(split_address)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainerConfig(Section):
    backend: Literal["auto", "transformers", "megatron"] = "auto"
    """`auto` takes Megatron-Core on a GPU, if it is installed and knows the model."""
    lr: NonNegative = 1e-6
    """AdamW's learning rate. Default: 1e-6, or 1e-5 with `lora.rank`."""
    warmup_steps: Natural = 0
    """The learning rate rises in a line over this many steps."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How it then falls towards `min_lr`, by the end of the run."""
    min_lr: NonNegative = 0.0
    """Where a decay ends."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: Positive = 1.0
    """Gradients are scaled down to this norm."""
    micro_batch_tokens: Count = 8192
    """Tokens in one forward pass. It sets the memory used, not the result. Unless you set it, it is
    halved if the GPU's memory is short."""
    listen: Address = "127.0.0.1:0"
    """The trainer's `host:port`. Port 0 takes a free one."""
    advertise: Name | None = None
    """The host in the run's `address`, where others reach the trainer. Default: found for you."""
    prometheus: Address | None = None
    """A `host:port` at which the trainer serves Prometheus metrics."""
    tensor_parallel: Count = 1
    """GPUs over which Megatron splits each layer, and the sequence between layers."""
    pipeline_parallel: Count = 1
    """Stages into which Megatron splits the layers."""
    expert_parallel: Count = 1
    """GPUs over which Megatron spreads the experts."""
    context_parallel: Count = 1
    """GPUs over which either learner spreads a micro-batch's tokens, for long sequences."""
    ranks: Count = Field(default_factory=lambda given: ParallelConfig.of(given).world_size)
    """Processes that train, one a GPU. Any beyond the parallel sizes are data-parallel. Default:
    torchrun's count, or the fewest that those sizes need."""
    recompute: bool | Literal["long"] | None = None
    """Activation checkpointing: keep each layer's input, and recompute the rest in backward.
    `long` does so only for a sequence over `micro_batch_tokens`. Default: as little as the
    GPU's memory allows."""
    router_replay: bool = False
    """Send each token through the experts that its sampler chose."""
    router_dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the routers' scores. Without `router_replay` it must be float32."""

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig.of(vars(self))

    @property
    def splits_model(self) -> bool:
        return self.tensor_parallel * self.pipeline_parallel * self.expert_parallel > 1

    @property
    def needs_megatron(self) -> bool:
        return self.backend == "megatron" or self.splits_model

    def recomputes(self, tokens: int) -> bool:
        """Returns whether to recompute the activations of a micro-batch of this size."""
        is_long = tokens > self.micro_batch_tokens
        return is_long if self.recompute == "long" else bool(self.recompute)

    def _conflicts(self) -> dict[str, object]:
        fewest = self.parallel.world_size
        return {
            f"ranks ({self.ranks}) must be a multiple of {fewest}, for these parallel sizes":
                self.ranks % fewest,
            "tensor, pipeline and expert parallelism are Megatron's: the transformers backend "
            "shards by ranks alone":
                self.splits_model and self.backend == "transformers",
            "recompute=long cannot go with expert_parallel, whose ranks must all recompute alike":
                self.recompute == "long" and self.expert_parallel > 1,
            "router_dtype must be float32 unless router_replay is on, as rounding would pick other "
            "experts than the sampler did":
                self.router_dtype != "float32" and not self.router_replay,
        }  # fmt: skip
