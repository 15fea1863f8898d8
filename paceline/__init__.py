"""Asynchronous GRPO for language models. Importing this package loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.client import AsyncClient, Client
    from paceline.errors import CallError, PacelineError
    from paceline.script.train import Run, train

__all__ = ["AsyncClient", "CallError", "Client", "PacelineError", "Run", "train"]

_MODULES = dict.fromkeys(["AsyncClient", "Client"], "client")
_MODULES |= dict.fromkeys(["CallError", "PacelineError"], "errors")
_MODULES |= dict.fromkeys(["Run", "train"], "script.train")


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, as gRPC would double the time that `--help` takes."""
    if name not in __all__:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"paceline.{_MODULES[name]}"), name)
