"""Runs inside the sandbox, with the standard library alone: sets limits, and runs the program."""

import ast
import json
import linecache
import os
import resource
import site
import sys
import traceback
import types
from typing import Any

_MAX_OPEN_FILES = 64


def main() -> None:
    job, report = json.load(sys.stdin), int(sys.argv.pop())
    sys.path += job["packages"]
    site.setquit()
    with open("/tmp/.stdin", "w") as file:  # Programs that read fast ask for the file's size.
        file.write(job["stdin"])
    os.dup2(os.open("/tmp/.stdin", os.O_RDONLY), 0)
    sys.stdin = open(0)  # noqa: SIM115
    limits = {
        resource.RLIMIT_AS: job["memory"],
        resource.RLIMIT_FSIZE: job["output"],
        resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    os.write(report, b"ready")
    sys.excepthook = _print_error

    # All that judges the program is in hand before the program can change any module.
    tests = [_compiled_test(test, f"test {n}") for n, test in enumerate(job["tests"], 1)]
    write, execute, token, passed = os.write, exec, job.pop("token"), 0
    module = types.ModuleType("solution" if tests else "__main__")
    sys.modules[module.__name__] = module
    execute(compile(_parsed(job["program"], "program"), "program", "exec"), vars(module))
    names = vars(module) | {"__name__": "__main__", _honest.__name__: _honest}
    for test in tests:
        try:
            execute(test, names)
            passed += 1
        except Exception:
            _print_error(*sys.exc_info())
    write(report, f"{token}{passed:8}".encode())


def _print_error(_: Any, error: Any, frames: Any) -> None:
    """Prints the last frames that are in the program or a test."""
    own = [frame for frame in traceback.extract_tb(frames) if "/" not in frame.filename]
    lines = traceback.format_list(own[-2:]) + traceback.format_exception_only(error)
    sys.stderr.write("".join(lines))


def _parsed(source: str, name: str) -> ast.Module:
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    return ast.parse(source, name)


def _compiled_test(source: str, name: str) -> types.CodeType:
    """Compiles a test with `_honest` around all that it compares."""

    def guarded(value: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(_honest.__name__, ast.Load()), [value], [])

    tree = _parsed(source, name)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Compare):
            node.left, *node.comparators = map(guarded, [node.left, *node.comparators])
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "assertEqual":
            node.args = [a if isinstance(a, ast.Starred) else guarded(a) for a in node.args]
    return compile(ast.fix_missing_locations(tree), name, "exec")


def _honest(value: Any, depth: int = 0) -> Any:
    """Returns a value, unless it or a part of it claims to equal anything at all."""
    try:
        equals_anything = (value == object()) is True
    except Exception:  # Many an honest __eq__ expects its own kind.
        equals_anything = False
    if equals_anything:
        raise AssertionError("a value claims to equal anything")
    if isinstance(value, list | tuple | dict) and depth < 4:
        for item in value.values() if isinstance(value, dict) else value:
            _honest(item, depth + 1)
    return value


if __name__ == "__main__":
    main()
