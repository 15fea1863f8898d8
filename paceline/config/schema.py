"""Defines a run's whole config. The docstrings in this folder are the source of docs/config.md."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, ValidationError, ValidationInfo, field_validator

from paceline.config.algorithm import AlgorithmConfig
from paceline.config.base import Count, Name, Positive, Section, explain
from paceline.config.data import DataConfig
from paceline.config.environments import DEFAULT_ENVIRONMENT, OWN_SECTIONS, EnvironmentConfig
from paceline.config.refit import RefitConfig
from paceline.config.rewards import AgentConfig, Rewards, ScoringConfig
from paceline.config.rollout import RolloutConfig
from paceline.config.run import GrpoConfig, InsightConfig, RunConfig
from paceline.config.sampling import MAX_KEPT_IDS, EvalConfig, SamplingConfig
from paceline.config.slurm import SlurmConfig
from paceline.config.teacher import TeacherConfig
from paceline.config.trainer import TrainerConfig

MAX_IMAGE_TOKENS = 16_384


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


ALL_LINEAR, EXPERTS = "all-linear", "experts"
GROUPED_ALIGNMENT = 8
"""The experts' grouped matrix products take rows of a multiple of this many numbers."""


class LoraConfig(Section):
    rank: Count | None = None
    """Train adapters of this rank, and leave the model's own weights frozen."""
    alpha: Positive | None = None
    """The adapters are scaled by this over `rank`. Default: twice `rank`."""
    targets: tuple[Name, ...] = ()
    """What gets adapters: linear layers such as `q_proj`, `all-linear` for all that can take one,
    and `experts` for each routed expert. Default: `all-linear`."""
    start: Path | None = None
    """A peft folder whose adapters training starts from. `rank` must be theirs."""

    def _conflicts(self) -> dict[str, object]:
        return {
            f"rank must be a multiple of {GROUPED_ALIGNMENT} for adapters on experts":
                EXPERTS in self.targets and (self.rank or 0) % GROUPED_ALIGNMENT,
        }  # fmt: skip


class Config(Section):
    """Holds every setting of a run, in sections."""

    model: ModelConfig
    data: DataConfig = DataConfig()
    reward: Rewards = ()
    """[A built-in](rewards.md#built-ins), `file.py:function` or `module:function`; or
    `{name, weight, args}` with one of those as its name; or a list of them. Default: none, so set
    it, `agent.name` or `teacher.name`."""
    agent: AgentConfig = AgentConfig()
    scoring: ScoringConfig = ScoringConfig()
    teacher: TeacherConfig = TeacherConfig()
    environments: tuple[EnvironmentConfig, ...] = ()
    """Several tasks to train on at once, each with a `name`, a `weight`, and its own `data`,
    `reward` or `agent`, `scoring`, `teacher`, `sampling` and `eval`. See
    [environments](environments.md). Default: one, named `default`, of the top-level keys."""
    grpo: GrpoConfig = GrpoConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    sampling: SamplingConfig = SamplingConfig()
    eval: EvalConfig = EvalConfig()
    lora: LoraConfig = LoraConfig()
    trainer: TrainerConfig = Field(TrainerConfig(), validate_default=True)
    rollout: RolloutConfig = RolloutConfig()
    refit: RefitConfig = RefitConfig()
    run: RunConfig = RunConfig()
    insight: InsightConfig = InsightConfig()
    slurm: SlurmConfig = SlurmConfig()

    @field_validator("trainer")
    @classmethod
    def _adapters_learn_faster(cls, trainer: TrainerConfig, info: ValidationInfo) -> TrainerConfig:
        has_adapters = info.data.get("lora", LoraConfig()).rank
        if has_adapters and "lr" not in trainer.model_fields_set:
            return trainer.model_copy(update={"lr": 1e-5})
        return trainer

    def by_environment(self) -> dict[str, "Config"]:
        """Returns each environment's view: the config of a run that has that environment alone."""
        if not self.environments:
            return {DEFAULT_ENVIRONMENT: self}
        return {entry.name: self._view(entry) for entry in self.environments}

    @property
    def weights(self) -> dict[str, float]:
        """Each environment's share of the trained prompts is in proportion to its weight here."""
        return {e.name: e.weight for e in self.environments} or {DEFAULT_ENVIRONMENT: 1.0}

    @property
    def has_reward(self) -> bool:
        """A reward or an agent scores this view's completions, unless it has only a teacher."""
        return bool(self.reward or self.agent.name)

    def _view(self, entry: EnvironmentConfig) -> "Config":
        sections: dict[str, Any] = {name: {} for name in OWN_SECTIONS if name != "reward"}
        for key, value in (entry.inherited(self._shared) | entry.settings).items():
            section, _, name = key.partition(".")
            (sections[section] if name else sections)[name or key] = value
        try:
            return Config.model_validate(dict(self) | {"environments": (), "reward": ()} | sections)
        except ValidationError as error:
            raise ValueError(f"environments.{entry.name}: {explain(error)}") from None

    @property
    def _shared(self) -> dict[str, Any]:
        """These are the top-level values that were set and that an entry may inherit, by key."""
        sections = {name: getattr(self, name) for name in OWN_SECTIONS if name != "reward"}
        return {"reward": self.reward} | {
            f"{name}.{key}": value
            for name, section in sections.items()
            for key, value in section
            if key in section.model_fields_set
        }

    @property
    def longest_completion(self) -> int:
        """No environment samples more tokens at once, in training or in evaluation."""
        return max(sampling.max_new_tokens for _, sampling in self._samplings())

    @property
    def longest_reportable_completion(self) -> int:
        """A group can report the top-k ids of each token for completions up to this length."""
        ids_a_token = max(size * sampling.effective_top_k for size, sampling in self._samplings())
        return MAX_KEPT_IDS // max(ids_a_token, 1)

    def _samplings(self) -> Iterator[tuple[int, SamplingConfig]]:
        """Yields each way in which the run samples a group, with the group's size."""
        for view in self.by_environment().values():
            yield view.grpo.group_size, view.sampling
            yield view.eval.samples, view.eval.applied_to(view.sampling)

    def _conflicts(self) -> dict[str, object]:
        return self._conflicts_of_several() if self.environments else self._conflicts_of_one()

    def _conflicts_of_several(self) -> dict[str, object]:
        self.by_environment()  # Each view is checked as a run of its own.
        names, shared = [entry.name for entry in self.environments], self._shared
        used = {key for entry in self.environments for key in entry.inherited(shared)}
        defaults = Config.model_construct()

        def is_default(key: str) -> bool:
            return bool(attrgetter(key)(self) == attrgetter(key)(defaults))

        return {f"two environments are named {name}": names.count(name) > 1 for name in names} | {
            f"{key} applies to no environment: set environments.NAME.{key}": not is_default(key)
            for key in shared
            if key not in used and not key.startswith("sampling.")  # Generate calls use those.
        }

    def _conflicts_of_one(self) -> dict[str, object]:
        grpo, trainer, rollout = self.grpo, self.trainer, self.rollout
        kept = max(size * sampling.fewest_kept_ids for size, sampling in self._samplings())
        needs_reward = {
            "algorithm.dynamic_sampling": self.algorithm.dynamic_sampling,
            "eval.keep_best": self.eval.keep_best,
            "data.drop_solved_at": self.data.drop_solved_at is not None,
        }
        sets_scoring = self.scoring != ScoringConfig(patience=self.scoring.patience)
        return {
            "data.train is required": not self.data.train,
            "reward is required": not self.has_reward and not self.teacher.is_set,
            **{f"{key} needs a reward": self.teacher.is_set and not self.has_reward and is_set
               for key, is_set in needs_reward.items()},
            "a teacher at a url gives logprobs at temperature 1 over all tokens, so "
            "sampling.temperature, top_k and top_p cannot apply":
                self.teacher.url and not self.sampling.is_plain,
            "an agent returns its own reward, so reward and scoring cannot apply":
                self.agent.name and (self.reward or sets_scoring),
            "the agent settings need agent.name":
                not self.agent.name and self.agent != AgentConfig(),
            "an agent writes its own messages, so data.system_prompt cannot apply":
                self.agent.name and self.data.system_prompt,
            "an agent passes stop strings in its own calls, so sampling.stop cannot apply":
                self.agent.name and self.sampling.stop,
            "the eval settings need data.eval":
                self.data.eval is None and self.eval != EvalConfig(),
            "data.system_prompt needs chats, but data.chat is false":
                self.data.system_prompt and self.data.chat is False,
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
            "adapters on experts need rollout.engine=transformers or megatron":
                EXPERTS in self.lora.targets and not rollout.needs_megatron
                and (rollout.engine == "vllm" or rollout.ranks > 1),
        }  # fmt: skip
