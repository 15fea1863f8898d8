"""Asynchronous GRPO for language models. Importing this package loads no torch."""

from paceline.errors import PacelineError

__all__ = ["PacelineError"]
