"""Defines how completions are sampled, in training and in evaluation."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from paceline.config.base import Count, Name, Natural, Section

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0  # What every engine samples exactly.
DEFAULT_NEW_TOKENS, DEFAULT_THINKING_TOKENS = 4096, 16_384
DEFAULT_TOP_K, MAX_TOP_K = 256, 1024
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_KEPT_IDS = 24 << 20  # A group's must fit into one message.
_MIN_DEFAULT_TOKENS = 256  # A default length shrinks to fit those ids, but no further than this.

Stops = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)], ...],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class SamplingConfig(Section):
    max_new_tokens: Count = DEFAULT_NEW_TOKENS
    """Most tokens in a completion. Default: 4,096, or 16,384 if the chat template has a thinking
    mode that is not switched off, within the model's context."""
    temperature: Annotated[float, Field(ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE)] = 1.0
    """Divides the logits, in sampling and in training alike."""
    stop: Stops = ()
    """Up to 16 strings, such as `</answer>`. A completion ends with the token that completes the
    first of them, and its text keeps the string."""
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

    @property
    def is_plain(self) -> bool:
        """Whether tokens are drawn from the model's own distribution."""
        return self.temperature == 1 and not self.effective_top_k

    @property
    def fewest_kept_ids(self) -> int:
        """A completion of full length reports this many ids, even if its default length shrinks."""
        has_length = "max_new_tokens" in self.model_fields_set
        return (self.max_new_tokens if has_length else _MIN_DEFAULT_TOKENS) * self.effective_top_k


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
    keep_best: bool = False
    """Checkpoint each evaluated step, and keep the one with the highest `eval/reward` as `best` in
    the run folder."""
    max_new_tokens: Count | None = None
    """Most tokens in a held-out prompt's completion. Default: `sampling.max_new_tokens`."""
    temperature: Annotated[float, Field(ge=0, le=MAX_TEMPERATURE)] | None = None
    """For held-out prompts; 0 takes the likeliest token. Default: `sampling.temperature`."""
    top_k: Annotated[int, Field(ge=0, le=MAX_TOP_K)] | None = None
    """For held-out prompts; 0 is as if `sampling.top_k` were not set. Default: `sampling.top_k`."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """As in training, but for held-out prompts. Default: `sampling.top_p`."""

    def applied_to(self, training: SamplingConfig) -> SamplingConfig:
        """Returns the settings with which held-out prompts are sampled."""
        own = self.model_dump(include=set(SamplingConfig.model_fields), exclude_none=True)
        greedy = {"top_k": None, "top_p": 1.0} if self.temperature == 0 else {}
        return training.model_copy(update=own | greedy)

    def _conflicts(self) -> dict[str, object]:
        return {
            f"temperature must be 0, or {MIN_TEMPERATURE} or more":
                0 < (self.temperature or 0) < MIN_TEMPERATURE,
            "at temperature 0 all samples are equal, so samples, top_k and top_p cannot apply":
                self.temperature == 0 and (self.samples > 1 or self.top_k or (self.top_p or 1) < 1),
        }  # fmt: skip
