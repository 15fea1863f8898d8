"""Defines the entries of `environments`, and how each one inherits the top-level sections."""

import re
import zlib
from typing import Annotated, Any

from pydantic import Field

from paceline.config.base import Positive, Section, checked
from paceline.config.rewards import Rewards

DEFAULT_ENVIRONMENT = "default"
"""The name of the only environment of a run that lists none."""
OWN_SECTIONS = ("data", "reward", "agent", "scoring", "teacher", "sampling", "eval")
RUN_WIDE = (
    "sampling.temperature",
    "sampling.top_k",
    "sampling.top_p",
    "eval.every",
    "eval.keep_best",
)
"""The keys of those sections that all environments share."""

_BAD_NAME = "{!r} must be up to 64 letters, digits, _ or -"
_NAME = re.compile(r"[\w-]{1,64}")  # "sums", "tool-use"


def environment_seed(seed: int, name: str) -> int:
    """Returns an environment's own seed, which does not depend on its place in the list."""
    return seed if name == DEFAULT_ENVIRONMENT else seed << 32 | zlib.crc32(name.encode())


class EnvironmentConfig(Section):
    """One environment. Its sections hold only the keys that replace the top-level ones."""

    name: Annotated[str, checked(_NAME.fullmatch, _BAD_NAME)]
    weight: Positive = 1.0
    data: dict[str, Any] = Field(default_factory=dict)
    reward: Rewards = ()
    agent: dict[str, Any] = Field(default_factory=dict)
    scoring: dict[str, Any] = Field(default_factory=dict)
    teacher: dict[str, Any] = Field(default_factory=dict)
    sampling: dict[str, Any] = Field(default_factory=dict)
    eval: dict[str, Any] = Field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        """These are the entry's own values, by dotted key."""
        sections = (name for name in OWN_SECTIONS if name != "reward")
        own = {f"{name}.{k}": v for name in sections for k, v in getattr(self, name).items()}
        return own | ({"reward": self.reward} if self.reward else {})

    def inherited(self, shared: dict[str, Any]) -> dict[str, Any]:
        """Returns those of the top-level settings, by dotted key, that apply to this entry."""
        own = self.settings
        merged, unused = shared | own, list[str]()
        if own.get("agent.name"):
            unused += ["reward"]
        if own.get("agent.name") or (merged.get("agent.name") and not self.reward):
            unused += ["data.system_prompt", "sampling.stop"]
            unused += [k for k in shared if k.startswith("scoring.") and k != "scoring.patience"]
        else:
            unused += [key for key in shared if key.startswith("agent.")]
        if own.keys() & {"teacher.name", "teacher.url"}:
            unused += ["teacher.name", "teacher.url", "teacher.revision"]
        teachers = own if "teacher.name" in unused else shared
        if not (teachers.get("teacher.name") or teachers.get("teacher.url")):
            unused += ["teacher.weight"]
        if not merged.get("data.eval"):
            unused += [key for key in shared if key.startswith("eval.")]
        return {key: value for key, value in shared.items() if key not in (*own, *unused)}

    def _conflicts(self) -> dict[str, object]:
        return {
            f"the name {self.name} is for a run that lists none": self.name == DEFAULT_ENVIRONMENT,
            **{f"{key} is for the whole run: set it at the top": key in self.settings
               for key in RUN_WIDE},
        }  # fmt: skip
