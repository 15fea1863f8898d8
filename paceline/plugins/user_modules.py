"""Finds the modules that belong to a user's function, as opposed to installed libraries."""

import ast
import contextlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from paceline.plugins.kept_code import KEPT, Modules, Source

OUR_PACKAGES = ("paceline", "refit", "rollout_svc", "trainer_svc")


def _is_library(name: str, path: str) -> bool:
    """Returns whether a module is part of Python, of Paceline or of an installed library."""
    return (
        name.partition(".")[0] in OUR_PACKAGES
        or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
        or Path(path).is_relative_to(sysconfig.get_path("stdlib"))
    )


def imported(names: Iterable[str], package: str) -> Modules:
    """Returns those of these imported modules that are the user's, or are inside `package`."""
    modules = {}
    for name in names:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if not spec or spec.name != name or not (path := spec.origin or "").endswith(".py"):
            continue
        is_wanted = name.partition(".")[0] == package or not _is_library(name, path)
        if is_wanted and (source := find(name)):
            modules[name] = source
    return modules


def reachable(name: str, root: Path) -> Modules:
    """Returns a module, and the user's modules under `root` that import statements lead to.

    Reading the statements also finds those inside functions, which have not run yet.
    """
    modules: Modules = {}
    waiting, seen = list(_with_parents(name)), set()
    while waiting:
        if (current := waiting.pop()) in seen:
            continue
        seen.add(current)
        source = find(current, under=root)
        if source and not _is_library(current, source.path):
            modules[current] = source
            waiting += imported_names(current, source)
    return modules


def imported_names(name: str, source: Source) -> Iterator[str]:
    """Yields the full name of every module that a module's import statements could load."""
    package = name if source.is_package else name.rpartition(".")[0]
    for node in _ast_nodes(source):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _with_parents(alias.name)
        elif isinstance(node, ast.ImportFrom):
            try:
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                continue
            yield from _with_parents(base)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def package_depth(source: Source) -> int:
    """Returns how many packages a file needs around it: 2 for `from .. import x`, often 0."""
    depths = [int(source.is_package)]
    for node in _ast_nodes(source):
        if isinstance(node, ast.ImportFrom):
            depths.append(node.level)
        elif isinstance(node, ast.Name) and node.id == "__package__":
            depths.append(1)
    return max(depths)


def find(name: str, under: Path | None = None) -> Source | None:
    """Returns the source that importing a name would run, without importing anything."""
    if source := KEPT.modules.get(name):
        return source if _is_under(source.path, under) else None
    if not (spec := _find_spec(name)):
        return None
    folders = list(spec.submodule_search_locations or ())
    with contextlib.suppress(OSError):  # It is in an archive, or unreadable. Importing says which.
        if spec.origin and spec.origin.endswith(".py") and _is_under(spec.origin, under):
            return Source.read(spec.origin)
        if not spec.origin and len(folders) == 1 and _is_under(folders[0], under):
            return Source.of_package(Path(folders[0]))
    return None


def _find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    package, _, last = name.rpartition(".")
    if not package or name in sys.modules:
        try:
            return importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
    # For a dotted name, importlib.util.find_spec would import the package.
    if not (parent := _find_spec(package)) or not parent.submodule_search_locations:
        return None
    return importlib.machinery.PathFinder.find_spec(last, list(parent.submodule_search_locations))


def _is_under(path: str, folder: Path | None) -> bool:
    return folder is None or Path(path).is_relative_to(folder)


def _with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _ast_nodes(source: Source) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(source.code))
    except (SyntaxError, ValueError):
        return iter(())  # An import of it reports that, if one ever runs.
