"""Keeps the source of a user's modules, so that editing their files cannot change a run.

A kept module is imported from its kept source, under the path of its own file. So `__file__`
still leads to the data files beside it.
"""

import hashlib
import importlib.machinery
import importlib.util
import json
import linecache
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, Self

from paceline.storage import write_atomically, writing

FILE_NAME = "kept_code.json"


class Source(NamedTuple):
    """A module's file, as it was when it was read."""

    path: str
    text: str

    @classmethod
    def read(cls, path: str | Path) -> Self:
        # Escapes let a file of any encoding pass through JSON.
        return cls(str(path), Path(path).read_bytes().decode("utf-8", "surrogateescape"))

    @classmethod
    def of_package(cls, folder: Path) -> Self:
        """Reads the folder's `__init__.py`. A namespace package gets an empty one."""
        path = folder / "__init__.py"
        return cls.read(path) if path.is_file() else cls(str(path), "")

    @property
    def code(self) -> bytes:
        return self.text.encode("utf-8", "surrogateescape")

    @property
    def is_package(self) -> bool:
        return Path(self.path).name == "__init__.py"


Modules = dict[str, Source]
"""Sources by the full names of their modules."""


class Code(NamedTuple):
    """All that another process needs to import a user's file or module as this one did."""

    source: str
    """This is the file's absolute path, or the module's name."""
    module: str
    """It is imported under this name."""
    sha256: str
    """The digest covers its own file, and the modules beside it that it imports."""
    modules: Modules
    """There are none for Paceline's own code, which is never kept."""
    folders: list[str]
    """It needs these on `sys.path`."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        code = cls(*fields)
        return code._replace(modules={name: Source(*s) for name, s in code.modules.items()})


class _KeptSourceLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.path)
        self._code = source.code

    def get_code(self, fullname: str) -> CodeType:
        compiled = compile(self._code, self.path, "exec", dont_inherit=True)
        # Tracebacks must show these lines too. With no time, the entry is never refreshed.
        lines = importlib.util.decode_source(self._code).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._code), None, lines, self.path
        return compiled


class KeptModules:
    """An import finder that serves the modules that this process keeps."""

    def __init__(self) -> None:
        self.modules: Modules = {}
        self.inherited: dict[str, Code] = {}
        """By its source, the code that another process loaded first."""

    def add(self, modules: Modules) -> None:
        """Keeps those of the modules that are not kept yet."""
        self.modules |= {name: s for name, s in modules.items() if name not in self.modules}
        if self.modules and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def inherit(self, kept: Iterable[Code]) -> None:
        """Makes this process load the code that another kept, whatever its files now hold."""
        for code in kept:
            if code.modules:
                self.inherited[code.source] = code
                self.add(code.modules)

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if not (source := self.modules.get(name)):
            return None
        return importlib.util.spec_from_file_location(
            name,
            source.path,
            loader=_KeptSourceLoader(name, source),
            submodule_search_locations=[] if source.is_package else None,
        )


KEPT = KeptModules()


def save(run_folder: Path, kept: Iterable[Code]) -> str:
    """Writes users' code into the run folder. Returns the file's SHA-256, or "" without any."""
    if not (own := {code.source: code for code in kept if code.modules}):
        return ""
    content = json.dumps([*own.values()])
    with writing(run_folder / FILE_NAME):
        run_folder.mkdir(parents=True, exist_ok=True)
        write_atomically(run_folder / FILE_NAME, content, mode=0o600)  # Code may hold an API key.
    return hashlib.sha256(content.encode()).hexdigest()


def load(run_folder: Path, sha256: str | None = None) -> list[Code]:
    """Returns the run's kept code, or none if this machine has no such file with that digest."""
    try:
        content = (run_folder / FILE_NAME).read_bytes()
    except OSError:
        return []
    if sha256 is not None and hashlib.sha256(content).hexdigest() != sha256:
        return []
    return [Code.from_json(fields) for fields in json.loads(content)]
