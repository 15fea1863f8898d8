"""Every setting of a run. The docstrings here are the source of docs/config.md."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from paceline.address import split_address

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0  # What every engine samples exactly.

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Transport = Literal["auto", "nccl", "gloo", "ipc", "grpc"]


def _checked_address(address: str) -> str:
    split_address(address)
    return address


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Model(Section):
    name: Annotated[str, Field(min_length=1)]
    """A Hugging Face name, or a folder."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """For compute and refit; `auto` is bfloat16 on a GPU. Master weights are always float32."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Most tokens in a prompt and its completion. Default: the model's limit, at most
    `sampling.max_new_tokens` + 8,192. Prompts that leave no room are skipped."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""


class Data(Section):
    train: Path
    """The prompts to train on."""
    eval: Path | None = None
    """Held-out prompts, scored before the first step and after the last."""
    chat: bool | None = None
    """Whether a plain prompt becomes a user message. Default: yes, if there is a chat template."""
    shuffle: bool = True
    """Take each epoch in a new seeded order."""


class Scoring(Section):
    timeout: Positive = 60
    """Seconds that the reward gets for one group before its process is killed."""
    workers: Count = 2
    """Most reward processes in each replica."""


class Grpo(Section):
    steps: Count = 100
    """Optimizer steps. Step `s` trains version `s-1` and yields version `s`."""
    prompts_per_step: Count = 8
    """Groups in one step's batch."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Completions sampled for each prompt."""
    max_lag: Natural = 1
    """No token older than this many versions is trained on. 0 is on-policy."""
    lead: Natural | None = None
    """Batches admitted ahead of the current step. Default: half of `max_lag`, rounded up."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The importance ratio is clipped below at 1 minus this."""
    clip_high: NonNegative = 0.2
    """The importance ratio is clipped above at 1 plus this."""
    ratio_cap: Annotated[float, Field(gt=1)] = 3.0
    """Caps the importance ratio where the advantage is negative."""
    kl: NonNegative = 0.0
    """Weight of the KL penalty to the initial model. Above 0, a frozen copy is kept in memory."""

    @property
    def batches_ahead(self) -> int:
        return math.ceil(self.max_lag / 2) if self.lead is None else self.lead

    @model_validator(mode="after")
    def _lead_fits_lag(self) -> Self:
        if self.batches_ahead > self.max_lag:
            raise ValueError(f"lead ({self.lead}) cannot be above max_lag ({self.max_lag})")
        return self


class Sampling(Section):
    max_new_tokens: Count = 256
    """Most tokens in a completion."""
    temperature: Annotated[float, Field(ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE)] = 1.0
    """Divides the logits, in sampling and in training alike."""
    stop_token_ids: tuple[Natural, ...] = ()
    """Ids that end a completion, besides the model's own end-of-sequence ids."""


class Eval(Section):
    every: Natural = 0
    """Also evaluate after every this many steps."""
    samples: Count = 1
    """Completions sampled for each held-out prompt."""
    max_prompts: Count | None = None
    """Use only the first this many held-out prompts."""


class Trainer(Section):
    backend: Literal["auto", "transformers", "megatron"] = "auto"
    """`auto` takes Megatron-Core on a GPU, if it is installed and knows the model."""
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: Positive = 1.0
    """Gradients are scaled down to this norm."""
    micro_batch_tokens: Count = 8192
    """Tokens in one forward pass. It sets the memory used, not the result."""
    listen: Annotated[str, AfterValidator(_checked_address)] = "127.0.0.1:0"
    """The trainer's `host:port`. Port 0 takes a free one."""


class Rollout(Section):
    engine: Literal["auto", "transformers", "vllm"] = "auto"
    """`auto` takes vLLM on a GPU, if it is installed and knows the model."""
    replicas: Count = 1
    """How many replicas `paceline train` starts."""
    max_running: Count | None = None
    """Most completions that a replica decodes at once. Default: 512 for vLLM, 64 otherwise."""
    kv_cache_gib: Positive | None = None
    """The size of vLLM's KV cache. Default: what the GPU has left, or a tenth of a shared GPU."""
    lease: Positive = 10
    """Seconds without a heartbeat after which a replica is evicted."""
    stall_timeout: Positive = 300
    """Seconds without progress after which a prompt is sent elsewhere."""
    max_retries: Natural = 3
    """How often a prompt is sent again before it counts as failed."""
    max_restarts: Natural = 3
    """How often `paceline train` restarts each crashed replica."""


class Refit(Section):
    transport: Transport = "auto"
    """`auto` takes CUDA IPC on a shared GPU, NCCL between GPUs, gloo between CPUs, else gRPC."""
    bucket_mib: Count = 256
    """The size of a bucket."""
    delta: Literal["auto", "never"] = "auto"
    """`auto` sends only what changed, when that is faster."""
    stage: Literal["auto", "always", "never"] = "auto"
    """Whether a replica receives into a spare copy while it decodes, or into its model while it
    pauses. `auto` stages weights of up to a quarter of the replica's memory."""
    timeout: Positive = 60
    """Seconds without progress after which a transfer is aborted."""


class Run(Section):
    dir: Path = Path("runs/default")
    """The run folder. Default: `runs/` and the config file's name."""
    seed: Natural = 0
    """Seeds the order of the prompts and the sampling."""
    checkpoint_every: Natural = 50
    """Steps between checkpoints; the last step gets one too. With 0, only a stop writes one."""
    keep_checkpoints: Count = 2
    """Older checkpoints are deleted."""
    resume: bool = False
    """Continue from the newest checkpoint, or start afresh if there is none."""
    deterministic: bool = False
    """Repeat bit for bit on a CPU, by sampling one group at a time. Needs one replica, lag 0."""


class Config(Section):
    model: Model
    data: Data
    reward: str
    """`math`, `file.py:function` or `module:function`."""
    scoring: Scoring = Scoring()
    grpo: Grpo = Grpo()
    sampling: Sampling = Sampling()
    eval: Eval = Eval()
    trainer: Trainer = Trainer()
    rollout: Rollout = Rollout()
    refit: Refit = Refit()
    run: Run = Run()

    @model_validator(mode="after")
    def _every_setting_can_apply(self) -> Self:
        if self.data.eval is None and self.eval != Eval():
            raise ValueError("the eval settings need data.eval")
        if self.rollout.kv_cache_gib and self.rollout.engine != "vllm":
            raise ValueError("rollout.kv_cache_gib needs rollout.engine=vllm")
        if self.run.deterministic and (self.grpo.max_lag or self.rollout.replicas > 1):
            raise ValueError("run.deterministic needs grpo.max_lag=0 and rollout.replicas=1")
        if self.model.max_length and self.sampling.max_new_tokens >= self.model.max_length:
            raise ValueError("sampling.max_new_tokens must be below model.max_length")
        return self
