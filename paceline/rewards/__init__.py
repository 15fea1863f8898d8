"""The built-in rewards. Each has TRL's signature, so a user's reward can call it."""

from paceline.rewards.code.reward import Code
from paceline.rewards.gym import reasoning_gym_reward
from paceline.rewards.judge import Judge
from paceline.rewards.math import math_reward
from paceline.rewards.text import exact_reward, regex_reward

__all__ = ["Code", "Judge", "exact_reward", "math_reward", "reasoning_gym_reward", "regex_reward"]
