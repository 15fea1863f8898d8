"""Asynchronous GRPO for language models. Importing this package loads no torch."""

from paceline.client import AsyncClient, Client
from paceline.errors import CallError, PacelineError

__all__ = ["AsyncClient", "CallError", "Client", "PacelineError"]
