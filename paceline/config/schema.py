"""Defines every setting of a run. The docstrings here are the source of docs/config.md."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from paceline.config.algorithm import AlgorithmConfig
from paceline.config.base import Count, Name, Natural, NonNegative, Positive, Section, checked
from paceline.config.refit import RefitConfig
from paceline.config.rewards import AgentConfig, Rewards, ScoringConfig
from paceline.config.rollout import RolloutConfig
from paceline.config.slurm import SlurmConfig
from paceline.config.trainer import TrainerConfig

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0  # What every engine samples exactly.
DEFAULT_NEW_TOKENS, DEFAULT_THINKING_TOKENS = 4096, 16_384
DEFAULT_TOP_K, MAX_TOP_K = 256, 1024
MAX_KEPT_IDS = 24 << 20  # A group's must fit into one message.
_MIN_DEFAULT_TOKENS = 256  # A default length shrinks to fit those ids, but no further than this.
MAX_IMAGE_TOKENS = 16_384
HUB_PREFIX = "hf:"
PLACEHOLDER = re.compile(r"\{\{ *([^\W\d][\w -]*?) *\}\}")  # "{{prompt}}", "{{ final answer }}"
_WANDB_PROJECT = re.compile(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}")  # "project", "entity/project"


def _checked_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is no text encoding") from None
    return encoding


def _checked_sources(sources: Any) -> str | tuple[str, ...]:
    items = sources if isinstance(sources, list | tuple) else [sources]
    if not items or not all(isinstance(item, str | Path) and item != "" for item in items):
        raise ValueError("expected a file, or a list of files")
    return tuple(map(str, items)) if items is sources else str(sources)


def listed(sources: str | tuple[str, ...]) -> tuple[str, ...]:
    return (sources,) if isinstance(sources, str) else sources


Sources = Annotated[str | tuple[str, ...], BeforeValidator(_checked_sources)]
_NO_PLACEHOLDER = "it needs a placeholder, such as {{{{prompt}}}}"  # Doubled for `str.format`.
Template = Annotated[str, checked(PLACEHOLDER.search, _NO_PLACEHOLDER)]
_BAD_PROJECT = r"expected project or entity/project, with none of \ # ? % :"
WandbProject = Annotated[str, checked(_WANDB_PROJECT.fullmatch, _BAD_PROJECT)]


class ModelConfig(Section):
    name: Name
    """A Hugging Face name, or a folder."""
    revision: Name | None = None
    """A branch, tag or commit of a model on the Hub. Default: its main branch."""
    trust_remote_code: bool = False
    """Whether to run the Python code that comes with the model. Each replica reads that code from
    `model.name`, on its own disk or the Hub."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """For compute and weight sync; `auto` is bfloat16 on a GPU. Master weights are float32."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Most tokens in a prompt and its completion. Default: the model's limit, at most
    `sampling.max_new_tokens` + 8,192, and under LongRoPE its original context. Prompts that leave
    no room are skipped."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}` or
    `{reasoning_effort: low}`. One that the template does not read is an error."""
    images: bool | None = None
    """Whether the model is shown images, and its vision tower trained. Default: if the data has
    any, or if Transformers cannot load the model for text alone."""
    max_image_tokens: Annotated[int, Field(ge=1, le=MAX_IMAGE_TOKENS)] = 1280
    """Larger images are scaled down to this, unless the model gives every image one size."""

    def _conflicts(self) -> dict[str, object]:
        is_folder = Path(self.name).is_absolute()
        return {"revision is for a model on the Hub, not a folder": self.revision and is_folder}


class DataConfig(Section):
    train: Sources
    """The prompts to train on: a file, a pattern, `hf:owner/name[:subset][@split]`, or a list."""
    eval: Sources | None = None
    """Held-out prompts, scored before the first step and after the last."""
    prompt_column: Name | None = None
    """Default: the first of `prompt`, `question`, `problem` and `messages`, in any case."""
    answer_column: Name | None = None
    """Default: verl's `reward_model.ground_truth`, or the first of `answer`, `final_answer`,
    `ground_truth` and `solution`."""
    template: Template | None = None
    """Builds the prompt. `{{prompt}}` and any other `{{column}}` stand for the row's values."""
    encoding: Annotated[str, AfterValidator(_checked_encoding)] | None = None
    """Of text files that have no byte order mark, such as `windows-1251`. Default: UTF-8."""
    system_prompt: Name | None = None
    """Put before every prompt that has no system message."""
    chat: bool | None = None
    """Whether a plain prompt becomes a user message. Default: yes, if there is a chat template."""
    shuffle: bool = True
    """Take each epoch in a new seeded order."""


class GrpoConfig(Section):
    steps: Count = 100
    """Optimizer steps. Step `s` trains version `s-1` and yields version `s`."""
    prompts_per_step: Count = 8
    """Groups in one step's batch."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Completions sampled for each prompt."""
    max_lag: Natural = 1
    """The staleness bound: no token more versions off-policy is trained on. 0 is on-policy."""
    lead: Natural | None = None
    """Batches admitted ahead of the current step. Default: half of `max_lag`, rounded up."""

    @property
    def batches_ahead(self) -> int:
        return math.ceil(self.max_lag / 2) if self.lead is None else self.lead

    def _conflicts(self) -> dict[str, object]:
        message = f"lead ({self.lead}) cannot be above max_lag ({self.max_lag})"
        return {message: self.batches_ahead > self.max_lag}


class SamplingConfig(Section):
    max_new_tokens: Count = DEFAULT_NEW_TOKENS
    """Most tokens in a completion. Default: 4,096, or 16,384 if the chat template has a thinking
    mode that is not switched off, within the model's context."""
    temperature: Annotated[float, Field(ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE)] = 1.0
    """Divides the logits, in sampling and in training alike."""
    stop_token_ids: tuple[Natural, ...] = ()
    """Ids that end a completion, besides the model's own end-of-sequence ids."""
    top_k: Annotated[int, Field(ge=2, le=MAX_TOP_K)] | None = None
    """Draw from this many likeliest tokens. Default: all, or 256 when `top_p` is set."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Of those, draw from the fewest that hold this much of their probability."""

    @property
    def effective_top_k(self) -> int:
        """An engine samples from this many token ids, and reports them. 0 stands for all."""
        return self.top_k or (DEFAULT_TOP_K if self.top_p < 1 else 0)


class EvalConfig(Section):
    every: Natural = 0
    """Also evaluate after every this many steps."""
    samples: Count = 1
    """Completions sampled for each held-out prompt."""
    max_prompts: Count | None = None
    """Use only the first this many held-out prompts."""
    pass_reward: float = 1.0
    """A completion with this score or more counts as passed, for pass@k."""
    pass_on: Name | None = None
    """The reward whose own score decides that, by its name in the metrics, or `total` for the
    weighted sum. Default: the first reward."""


class LoraConfig(Section):
    rank: Count | None = None
    """Train adapters of this rank, and leave the model's own weights frozen."""
    alpha: Positive | None = None
    """The adapters are scaled by this over `rank`. Default: twice `rank`."""
    targets: tuple[Name, ...] = ()
    """The linear layers that get adapters, such as `q_proj`. Default: all that can take one."""


class RunConfig(Section):
    dir: Path = Path("runs/default")
    """The run folder. Default: `runs/` and the config file's name."""
    seed: Natural = 0
    """Seeds the order of the prompts and the sampling."""
    checkpoint_every: Natural = 50
    """Steps between checkpoints; the last step gets one too. With 0, only an early end does."""
    checkpoint_minutes: NonNegative = Field(
        default_factory=lambda given: 30.0 if given["checkpoint_every"] else 0.0
    )
    """Also checkpoint after a step when the last checkpoint is this old; with 0, never. Default:
    30, or 0 if `checkpoint_every` is 0."""
    keep_checkpoints: Count = 2
    """Older checkpoints are deleted."""
    resume: bool = False
    """Continue from the newest checkpoint, or start afresh if there is none."""
    deterministic: bool = False
    """Repeat bit for bit on a CPU, by sampling one group at a time. Needs one replica, lag 0."""


class InsightConfig(Section):
    tensorboard: bool = True
    """Write the metrics to `tensorboard/` in the run folder too."""
    wandb: WandbProject | None = None
    """Send the metrics and settings to this Weights & Biases `project` or `entity/project`."""


class Config(Section):
    """Holds every setting of a run, in sections."""

    model: ModelConfig
    data: DataConfig
    reward: Rewards = ()
    """`math`, `exact`, `regex`, `file.py:function` or `module:function`; or `{name, weight, args}`
    with one of those as its name; or a list of them. Default: none, so set it or `agent.name`."""
    agent: AgentConfig = AgentConfig()
    scoring: ScoringConfig = ScoringConfig()
    grpo: GrpoConfig = GrpoConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    sampling: SamplingConfig = SamplingConfig()
    eval: EvalConfig = EvalConfig()
    trainer: TrainerConfig = TrainerConfig()
    lora: LoraConfig = LoraConfig()
    rollout: RolloutConfig = RolloutConfig()
    refit: RefitConfig = RefitConfig()
    run: RunConfig = RunConfig()
    insight: InsightConfig = InsightConfig()
    slurm: SlurmConfig = SlurmConfig()

    @property
    def longest_reportable_completion(self) -> int:
        """A group can report the top-k ids of each token for completions up to this length."""
        ids_a_token = max(self.grpo.group_size, self.eval.samples) * self.sampling.effective_top_k
        return MAX_KEPT_IDS // max(ids_a_token, 1)

    def _conflicts(self) -> dict[str, object]:
        grpo, sampling, trainer, rollout = self.grpo, self.sampling, self.trainer, self.rollout
        has_length = "max_new_tokens" in sampling.model_fields_set
        length = sampling.max_new_tokens if has_length else _MIN_DEFAULT_TOKENS
        kept = max(grpo.group_size, self.eval.samples) * length * sampling.effective_top_k
        sets_scoring = self.scoring != ScoringConfig(patience=self.scoring.patience)
        return {
            "reward is required": not self.reward and not self.agent.name,
            "an agent returns its own reward, so reward and scoring cannot apply":
                self.agent.name and (self.reward or sets_scoring),
            "the agent settings need agent.name":
                not self.agent.name and self.agent != AgentConfig(),
            "an agent writes its own messages, so data.system_prompt cannot apply":
                self.agent.name and self.data.system_prompt,
            "the eval settings need data.eval":
                self.data.eval is None and self.eval != EvalConfig(),
            "data.system_prompt needs chats, but data.chat is false":
                self.data.system_prompt and self.data.chat is False,
            "refit.stage=always could deadlock a replica of several GPUs, unless "
            "refit.transport=grpc": self.refit.stage == "always" and rollout.ranks > 1
                and self.refit.transport != "grpc",
            "refit.transport=ipc needs a trainer of one rank, which does not take turns":
                self.refit.transport == "ipc" and (trainer.ranks > 1 or rollout.time_shared),
            "trainer.router_replay cannot apply to an agent's episodes":
                trainer.router_replay and self.agent.name,
            "trainer.router_replay needs the embedded engine, or vLLM without pipeline_parallel":
                trainer.router_replay
                and (rollout.needs_megatron or rollout.pipeline_parallel > 1),
            "run.deterministic needs grpo.max_lag=0 and rollout.replicas=1":
                self.run.deterministic and (grpo.max_lag or rollout.replicas > 1),
            "algorithm.overlong_zone measures one completion, so it must be 0 with an agent":
                self.agent.name and self.algorithm.overlong_zone,
            f"a group could report {kept:,} kept ids, over the limit of {MAX_KEPT_IDS:,}: "
            "lower sampling.top_k": kept > MAX_KEPT_IDS,
            "algorithm.minibatches must divide grpo.prompts_per_step":
                grpo.prompts_per_step % self.algorithm.minibatches,
            "trainer.min_lr needs trainer.decay, and cannot be above trainer.lr":
                trainer.min_lr and (trainer.decay == "none" or trainer.min_lr > trainer.lr),
            "the lora settings need lora.rank": not self.lora.rank and self.lora != LoraConfig(),
            "lora.rank needs trainer.backend=transformers":
                self.lora.rank and trainer.needs_megatron,
        }  # fmt: skip
