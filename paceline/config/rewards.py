"""Defines the settings of rewards and agents."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue

from paceline.config.base import Count, Name, NonNegative, Positive, Section

GYM_PREFIX = "reasoning-gym:"
"""A data source that starts with this names a task of reasoning-gym."""


class RewardConfig(Section):
    name: Name
    weight: float = 1.0
    args: dict[str, JsonValue] = Field(default_factory=dict)


def _as_rewards(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return [{"name": item} if isinstance(item, str) else item for item in items]


Rewards = Annotated[tuple[RewardConfig, ...], BeforeValidator(_as_rewards)]


class AgentConfig(Section):
    name: Name | None = None
    """`file.py:function`, `module:function` or [`openenv`](libraries.md#openenv), in place of
    `reward`. See [agents](agents.md)."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Passed to the agent by name."""
    max_turns: Count = 16
    """Most calls to the model in one episode."""
    timeout: Positive = 600
    """Seconds that one episode may take."""
    limit_reward: float = 0.0
    """The reward of an episode that runs out of turns, time or context."""
    workers: Count = 16
    """Most agent processes in each replica. Each runs one group's episodes at once."""


class ScoringConfig(Section):
    timeout: Positive = 60
    """Seconds that the reward gets for one group before its process is killed."""
    workers: Count = 2
    """Most reward processes in each replica."""
    concurrency: Count = 256
    """Most groups that each replica scores at once. A process takes its next group while an async
    reward waits."""
    patience: NonNegative = 300
    """Seconds for which a reward or an agent that stops working is retried, before the run ends."""
    completions: Literal["auto", "text", "chat"] = "auto"
    """Whether a reward gets its prompts and completions as strings, or as lists of messages.
    `auto` gives messages where the row's prompt is a list of messages, as TRL does."""
