"""Hands the functions that were given to `paceline.train` to the processes that it starts.

They are pickled into a private, temporary folder, which only those processes' environment names.
The config holds a label for each, so a replica that was started otherwise gets no code.
"""

import functools
import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from paceline.errors import PacelineError, describe
from paceline.plugins import user_modules
from paceline.plugins.forks import forks_end_here
from paceline.plugins.kept_code import KEPT, Code

FOLDER_VARIABLE = "PACELINE_CLOSURES"
LABEL = re.compile(r"<closure (\d+)>")


class Closures:
    """Pickles functions into a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        self.env = {FOLDER_VARIABLE: str(folder)}
        """A child process needs these variables to load the functions."""

    def add(self, function: Callable[..., Any], key: str) -> str:
        """Returns what stands for the function in the setting `key`."""
        named = function.func if isinstance(function, functools.partial) else function
        name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))
        try:
            pickled = cloudpickle.dumps(function)
        except Exception as error:
            raise PacelineError(
                f"{key}: {name} runs in another process, but uses a value that cannot be sent "
                f"there ({describe(error)}): make that value inside the function"
            ) from None
        self._count += 1
        folders = [os.path.abspath(folder) for folder in sys.path]
        (self._folder / str(self._count)).write_bytes(pickle.dumps((folders, pickled)))
        return f"<closure {self._count}>:{name}"


@functools.cache
def load(label: str) -> tuple[Callable[..., Any], Code]:
    """Returns a function, with the user's modules that it imports, which the run then keeps."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        raise PacelineError(
            "it was given to paceline.train as a function, which only the processes of that call "
            "get. To use it elsewhere, name it as file.py:function"
        )
    folders, pickled = pickle.loads(Path(folder, LABEL.sub(r"\1", label)).read_bytes())
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    before = set(sys.modules)
    with forks_end_here():
        function = pickle.loads(pickled)
    modules = user_modules.imported(sorted(sys.modules.keys() - before), package="")
    KEPT.add(modules)
    return function, Code(label, "", hashlib.sha256(pickled).hexdigest(), modules, folders)
