"""The built-in rewards. Each has TRL's signature, so a user's reward can call it."""

from paceline.rewards.math import math_reward
from paceline.rewards.text import exact_reward, regex_reward

__all__ = ["exact_reward", "math_reward", "regex_reward"]
