"""The built-in rewards."""

from paceline.rewards.math import math_reward

__all__ = ["math_reward"]
