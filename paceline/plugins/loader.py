"""Loads a user's function from `file.py:function` or `module:function`."""

import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.errors import PacelineError, describe
from paceline.plugins import closures, user_modules
from paceline.plugins.forks import forks_end_here
from paceline.plugins.kept_code import KEPT, Code, Modules, Source

_added_folders: set[str] = set()  # What users' code has put on `sys.path`.


def load_function(spec: str, key: str) -> tuple[Callable[..., Any], Code]:
    """Returns a function with its code. `key` is the setting that named it.

    A process reads each file once, so a later call returns the same code even after an edit.
    """
    source, _, name = spec.rpartition(":")
    if not source:
        raise PacelineError(f"{key}: {spec!r} is neither file.py:function nor module:function")
    try:
        if closures.LABEL.fullmatch(source):
            return closures.load(source)
        module, code = _load(os.path.abspath(source) if source.endswith(".py") else source)
    except (Exception, SystemExit) as error:
        what = f"load {name}" if closures.LABEL.fullmatch(source) else f"import {source}"
        raise PacelineError(f"{key}: cannot {what}: {describe(error)}") from None
    if not callable(function := getattr(module, name, None)):
        raise PacelineError(f"{key}: {source} has no function {name!r}")
    return function, code


@functools.cache
def _load(source: str) -> tuple[ModuleType, Code]:
    if code := KEPT.inherited.get(source):
        _add_to_sys_path(code.folders)
        return _import(code.module), code
    if source.endswith(".py"):
        name, root = _keep_file(Path(source))
        folders = [os.path.dirname(source), str(root)]
    else:
        # A console script, unlike `python -m`, leaves the working directory out.
        name, root, folders = source, None, [os.getcwd()]
        _add_to_sys_path(folders)
    before = set(sys.modules)
    module = _import(name)
    package = name.partition(".")[0]
    if package in user_modules.OUR_PACKAGES or not (own := user_modules.find(name)):
        text = Path(module.__file__).read_bytes() if module.__file__ else b""
        return module, Code(source, name, _digest(text, {}), {}, folders)

    root = root or Path(own.path).parents[name.count(".") + own.is_package]
    beside = user_modules.reachable(name, root)
    _refuse_name_clashes(beside, folders)
    others = user_modules.imported(sorted(sys.modules.keys() - before), package)
    modules = {name: own} | beside | others
    KEPT.add(modules)
    beside.pop(name, None)
    return module, Code(source, name, _digest(own.code, beside), modules, folders)


def _import(name: str) -> ModuleType:
    with forks_end_here():
        return importlib.import_module(name)


def _add_to_sys_path(folders: list[str]) -> None:
    """Puts folders last on `sys.path`, where they hide no installed package."""
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    _added_folders.update(folders)


def _keep_file(path: Path) -> tuple[str, Path]:
    """Makes a file importable. Returns its module's name, and the folder that holds its imports."""
    name = next((name for name, kept in KEPT.modules.items() if kept.path == str(path)), None)
    source = KEPT.modules[name] if name else Source.read(path)
    depth = user_modules.package_depth(source)
    # Its outermost package is as far up as its relative imports reach, or as __init__.py files do.
    top = path.parents[min(max(depth, 1), len(path.parents)) - 1]
    while top != top.parent and _is_package(top.parent):
        top = top.parent
    root = top.parent if _is_package(top) else top
    _add_to_sys_path([str(path.parent), str(root)])
    if name:
        return name, root
    if not depth:  # Its package's __init__.py is not run, as that may import much more.
        KEPT.add({_unique_module_name(path): source})
        return _unique_module_name(path), root

    package = Source.of_package(top)
    is_found_by_name = top.name.isidentifier() and user_modules.find(top.name) == package
    name = top.name if is_found_by_name else _unique_module_name(top)
    KEPT.add({name: package})
    for part in path.parent.relative_to(top).parts:
        name, top = f"{name}.{part.replace('.', '_')}", top / part
        KEPT.add({name: Source.of_package(top)})
    if not source.is_package:
        name = f"{name}.{path.stem.replace('.', '_')}"
        KEPT.add({name: source})
    return name, root


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _unique_module_name(path: Path) -> str:
    """Returns a module name that no other file or folder has."""
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:8]
    return f"_plugin_{path.stem.replace('.', '_')}_{digest}"


def _refuse_name_clashes(modules: Modules, folders: list[str]) -> None:
    """Raises if an import would get another user file's neighbour in place of its own."""
    names = {n for name, s in modules.items() for n in user_modules.imported_names(name, s)}
    for name in sorted(names & KEPT.modules.keys()):
        found, own = KEPT.modules[name], _files_named(name, folders)
        is_foreign = found.path not in own and found.path in _files_named(name, _added_folders)
        if is_foreign and own and Source.read(own[0]).text != found.text:
            raise PacelineError(
                f"both {own[0]} and {found.path} are imported as {name}: "
                "rename one, or use relative imports"
            )


def _files_named(name: str, folders: Iterable[str]) -> list[str]:
    """Returns the files in these folders that could be imported under a name."""
    stems = [os.path.join(folder, *name.split(".")) for folder in folders]
    paths = [stem + ending for stem in stems for ending in ("/__init__.py", ".py")]
    return list(filter(os.path.isfile, paths))


def _digest(code: bytes, neighbours: Modules) -> str:
    """Returns a digest that depends on no path. Without neighbours it is that of the file."""
    digests = sorted(hashlib.sha256(s.code).digest() for s in neighbours.values() if s.text)
    return hashlib.sha256(code + b"".join(digests)).hexdigest()
