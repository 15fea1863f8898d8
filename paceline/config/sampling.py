"""Defines how completions are sampled, in training and in evaluation."""

from typing import Annotated

from pydantic import Field

from paceline.config.base import Count, Name, Natural, Section

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0  # What every engine samples exactly.
DEFAULT_NEW_TOKENS, DEFAULT_THINKING_TOKENS = 4096, 16_384
DEFAULT_TOP_K, MAX_TOP_K = 256, 1024
MAX_KEPT_IDS = 24 << 20  # A group's must fit into one message.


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
