"""Defines the replicas' settings."""

from typing import Literal

from pydantic import Field, JsonValue

from paceline.config.base import Count, Natural, Positive, Section
from paceline.config.parallel import ParallelConfig

DECIDED_ELSEWHERE = {
    ("dtype",): "model.dtype",
    ("model", "load_format", "tokenizer"): "model.name",
    ("max_model_len", "max_sequence_length"): "model.max_length",
    ("max_num_seqs", "max_requests"): "rollout.max_running",
    ("max_num_batched_tokens", "max_tokens"): "rollout.max_batch_tokens",
    ("kv_cache_memory_bytes", "gpu_memory_utilization", "buffer_size_gb"): "rollout.kv_cache_gib",
    ("tensor_parallel_size", "distributed_executor_backend"): "rollout.tensor_parallel",
    ("pipeline_parallel_size",): "rollout.pipeline_parallel",
    ("data_parallel_size",): "rollout.replicas",
    ("nnodes",): "rollout.nodes",
    ("quantization",): "rollout.quantization",
    ("enable_sleep_mode", "kv_cache_management_mode"): "rollout.colocate",
    ("enable_return_routed_experts",): "trainer.router_replay",
    ("logprobs_mode", "generation_config", "override_generation_config", "speculative_config",
     "num_speculative_tokens"): "the sampling section",
    ("moe_router_dtype",): "Paceline, whose routers sample in float32",
    ("async_sched_mode", "enable_chunked_prefill"): "Paceline",
}  # fmt: skip
"""Engine arguments that would contradict a setting, or falsify logprobs or versions."""


class RolloutConfig(Section):
    engine: Literal["auto", "transformers", "vllm", "megatron"] = "auto"
    """`auto` takes the embedded engine, `transformers`. On a GPU it takes vLLM, if that is
    installed, for several ranks, over 4B parameters of experts, or a model on the slow path."""
    replicas: Count = 1
    """How many replicas `paceline train` starts."""
    tensor_parallel: Count = 1
    """GPUs over which a replica splits each layer."""
    pipeline_parallel: Count = 1
    """Stages into which a replica splits the layers."""
    expert_parallel: Count = 1
    """GPUs over which Megatron's engine spreads the experts."""
    nodes: Count = 1
    """Machines that each replica spans."""
    max_running: Count | None = None
    """Most completions that a replica decodes at once. Default: 512 for vLLM, and for the embedded
    engine on a GPU; 256 for Megatron's dynamic engine; 64 otherwise."""
    kv_cache_gib: Positive | None = None
    """The paged KV cache on each GPU. Default: what it has left, or a tenth of a shared one or of
    a CPU's memory."""
    max_batch_tokens: Count | None = None
    """Most tokens, of prefill and decode, in one step of an engine with a paged cache. Default:
    8,192, or as many more as the engine needs. The embedded engine counts prefill alone, and takes
    2,048 on a CPU."""
    batching: Literal["dynamic", "static"] = "dynamic"
    """Which of Megatron's engines. A static batch holds `max_running` sequences of
    `model.max_length`."""
    quantization: Literal["none", "fp8", "mxfp8"] = "none"
    """vLLM quantises each version as it arrives. MXFP8 needs a Blackwell GPU."""
    engine_args: dict[str, JsonValue] = Field(default_factory=dict)
    """More arguments for vLLM's `EngineArgs`, or for Megatron's `InferenceConfig`."""
    colocate: Literal["auto", "side_by_side", "turns"] = "auto"
    """How replicas share the trainer's GPUs. With `auto`, `paceline train` shares them only if
    there are too few, and takes turns only if both would not fit."""
    lease: Positive = 10
    """Seconds without a heartbeat after which a replica is evicted."""
    stall_timeout: Positive = 300
    """Seconds without progress after which a prompt is sent elsewhere."""
    max_retries: Natural = 3
    """How often a prompt is sent again before it counts as failed."""
    max_restarts: Natural = 3
    """How often `paceline train` restarts each crashed replica."""

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig.of(vars(self))

    @property
    def ranks(self) -> int:
        """A replica has this many processes, one for each GPU."""
        return self.parallel.world_size

    @property
    def needs_megatron(self) -> bool:
        return self.engine == "megatron" or self.expert_parallel > 1

    @property
    def time_shared(self) -> bool:
        return self.colocate == "turns"

    def _conflicts(self) -> dict[str, object]:
        is_paged = self.engine == "vllm" or (self.engine, self.batching) == ("megatron", "dynamic")
        return {
            **{
                f"{key} does not apply to static batching":
                    getattr(self, key) and self.batching == "static"
                for key in ("kv_cache_gib", "max_batch_tokens")
            },
            "engine_args needs engine=vllm, or engine=megatron with dynamic batching":
                self.engine_args and not is_paged,
            **{
                f"engine_args.{name} is decided by {owner}": name in self.engine_args
                for names, owner in DECIDED_ELSEWHERE.items() for name in names
            },
            "batching needs engine=megatron": self.batching == "static" and not self.needs_megatron,
            "quantization needs engine=vllm": self.quantization != "none" and self.engine != "vllm",
            "expert_parallel needs engine=megatron":
                self.expert_parallel > 1 and self.engine not in ("auto", "megatron"),
            "the parallel sizes need engine=vllm or engine=megatron":
                self.ranks > 1 and self.engine == "transformers",
            f"nodes ({self.nodes}) must divide a replica's {self.ranks} GPUs":
                self.ranks % self.nodes,
        }  # fmt: skip
