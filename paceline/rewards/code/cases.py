"""Reads a row's tests, in the shapes that data sets of programming tasks have."""

import ast
import contextlib
import json
import re
from typing import Any, NamedTuple

from paceline.data.columns import Row, Sparse

_PAIR_KEYS = ("input", "output"), ("stdin", "stdout"), ("input", "expected_output")
_CHECKS_NOTHING = ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign
_RUNNER = re.compile(r"\b(unittest|pytest)\.main\(")  # It would exit, which fails a test.
_RUN_CLASS = """
import sys, unittest
suite = unittest.defaultTestLoader.loadTestsFromTestCase({})
result = unittest.TextTestRunner(sys.stderr).run(suite)
assert result.wasSuccessful() and result.testsRun and not result.skipped
"""


class Tests(NamedTuple):
    """A row has one of these two kinds of test."""

    scripts: list[str]
    """Each is Python that runs after the program, and passes unless it raises."""
    pairs: list[tuple[str, str]]
    """Each is the program's standard input, with the output that it must give."""


class TestsColumn(Sparse):
    """Names the column of tests, which are checked as the data is read."""

    def check(self, row: Row) -> None:
        read_tests(row[self], row.get("entry_point"))


def read_tests(value: Any, entry_point: str | None = None) -> Tests | None:
    """Returns None if the row has no tests. `entry_point` is what HumanEval's `check` is given."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict) and {"inputs", "outputs"} <= value.keys():
        are_lists = isinstance(value["inputs"], list) and isinstance(value["outputs"], list)
        if value.get("fn_name") or not are_lists or len(value["inputs"]) != len(value["outputs"]):
            raise ValueError("the tests need an output for each input, and no fn_name")
        value = list(zip(value["inputs"], value["outputs"], strict=True))
    items = value if isinstance(value, list) else [value]
    items = [item for item in items if item is not None and item != ""]
    if not items:
        return None
    if all(isinstance(item, str) for item in items):
        return Tests(_scripts(items, entry_point), [])
    return Tests([], list(map(_pair, items)))


def _pair(item: Any) -> tuple[str, str]:
    texts = item
    if isinstance(item, dict) and item.get("testtype") != "functional":
        texts = next(([item[i], item[o]] for i, o in _PAIR_KEYS if {i, o} <= item.keys()), None)
    match texts:
        case [str(given), str(expected)]:
            return given, expected
    raise ValueError(f"expected a test with the texts input and output, not {item!r:.200}")


def _scripts(sources: list[str], entry_point: str | None) -> list[str]:
    """Joins each source that only prepares, such as an import, to the test that follows it."""
    scripts, pending = [], ""
    for source in sources:
        if script := _script(pending := pending + source + "\n", entry_point):
            scripts.append(script)
            pending = ""
    if pending:
        raise ValueError(f"a test checks nothing: {pending!r:.200}")
    return scripts


def _script(source: str, entry_point: str | None) -> str | None:
    """Returns a test with calls to the checks that it only defines, or None if it cannot fail."""
    try:
        body = ast.parse(source).body
    except SyntaxError as error:
        raise ValueError(f"a test is no Python ({error}): {source!r:.200}") from None
    body = [node for node in body if not _RUNNER.search(ast.unparse(node))]
    statements = [node for node in body if not isinstance(node, _CHECKS_NOTHING)]
    used = {n.id for node in statements for n in ast.walk(node) if isinstance(n, ast.Name)}
    calls = []
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.name not in used:
            if node.name == "check" and entry_point:
                calls.append(f"check({entry_point})")
            elif node.name.startswith("test") and not node.args.args:
                calls.append(f"{node.name}()")
            elif node.name == "check" or node.name.startswith("test"):
                raise ValueError(f"nothing calls the test {node.name}: it may need an entry_point")
        elif isinstance(node, ast.ClassDef) and any(
            "TestCase" in ast.unparse(b) for b in node.bases
        ):
            calls.append(_RUN_CLASS.format(node.name))
    can_fail = calls or any(map(_may_fail, statements))
    return "\n".join([*map(ast.unparse, body), *calls]) if can_fail else None


def _may_fail(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr):  # Without its `assert`, `f(1) == 2` passes.
        return isinstance(statement.value, ast.Call)
    return any(isinstance(node, ast.Assert | ast.Raise | ast.Call) for node in ast.walk(statement))
