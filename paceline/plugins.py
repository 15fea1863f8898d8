"""Loads a user's function from `file.py:function` or `module:function`."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.errors import PacelineError, describe


def load_function(spec: str, key: str) -> tuple[Callable[..., Any], str]:
    """The function, and the SHA-256 of its file. `key` is the setting that named it."""
    source, _, name = spec.rpartition(":")
    if not source:
        raise PacelineError(f"{key}: {spec!r} is neither file.py:function nor module:function")
    try:
        if source.endswith(".py"):
            code = Path(source).read_bytes()
            module = _import_file(Path(source), code)
        else:
            module = _import_module(source)
            code = Path(module.__file__).read_bytes() if module.__file__ else b""
    except (Exception, SystemExit) as error:
        raise PacelineError(f"{key}: cannot import {source}: {describe(error)}") from None
    if not callable(function := getattr(module, name, None)):
        raise PacelineError(f"{key}: {source} has no function {name!r}")
    return function, hashlib.sha256(code).hexdigest()


def _import_module(name: str) -> ModuleType:
    sys.path.append("")  # A console script, unlike `python -m`, leaves the working directory out.
    return importlib.import_module(name)


@functools.cache  # Several functions of one file share its module.
def _import_file(path: Path, code: bytes) -> ModuleType:
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
    spec = importlib.util.spec_from_file_location(f"_plugin_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From source: cached bytecode is trusted by size and second, which a quick edit can keep.
    exec(compile(code, path, "exec"), vars(module))
    return module
