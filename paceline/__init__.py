"""Asynchronous GRPO for language models. Importing this package loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.client import AsyncClient, Client
    from paceline.errors import CallError, PacelineError

__all__ = ["AsyncClient", "CallError", "Client", "PacelineError"]


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, as gRPC would double the time that `--help` takes."""
    if name not in __all__:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    module = "paceline.errors" if name.endswith("Error") else "paceline.client"
    return getattr(importlib.import_module(module), name)
