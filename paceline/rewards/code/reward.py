"""The `code` reward, which runs a completion's Python against the row's tests."""

import concurrent.futures
import re
import textwrap
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import Field

from paceline.config.base import Count, Name, Positive, Section
from paceline.rewards.answers import replies
from paceline.rewards.code.cases import Tests, TestsColumn, read_tests
from paceline.rewards.code.sandbox import Sandbox

AT_ONCE = 16
_FENCED = re.compile(r"^ *```(\S*) *\n(.*?)(?:^ *``` *$|\Z)", re.M | re.S)
_DEFINES = re.compile(r"^(?:async def|def|class) ", re.M)


class Code(Section):
    """Scores 1 if a completion's program passes every test. Constructing it tries the sandbox."""

    column: Name = "tests"
    partial: bool = False
    timeout: Positive = 10
    memory_mib: Annotated[int, Field(ge=64)] = 1024
    output_mib: Count = 16
    site_packages: bool = False
    _sandbox: Sandbox

    def model_post_init(self, _: Any) -> None:
        self._sandbox = Sandbox(self.memory_mib << 20, self.output_mib << 20, self.site_packages)

    @property
    def required_columns(self) -> list[str]:
        return [TestsColumn(self.column)]

    def __call__(
        self,
        completions: Sequence[Any],
        entry_point: Sequence[str | None] | None = None,
        begins_in_thinking: Sequence[bool] | None = None,
        log_extra: Callable[[str, Sequence[Any]], None] = lambda *_: None,
        **columns: Any,
    ) -> list[float | None]:
        """Returns None for a row that has no tests. Raises if its tests could never fail."""
        names = entry_point or [None] * len(completions)
        tests = [read_tests(*case) for case in zip(columns[self.column], names, strict=True)]
        texts = replies(completions, None, begins_in_thinking)
        with concurrent.futures.ThreadPoolExecutor(AT_ONCE) as threads:
            results = list(threads.map(self._score, texts, tests))
        log_extra("code", [report for _, report in results])
        return [score for score, _ in results]

    def _score(self, reply: str | None, tests: Tests | None) -> tuple[float | None, str | None]:
        """Returns the score, and a report with the first failure."""
        if not tests:
            return None, None
        program, deadline = program_in(reply or "", tests), time.monotonic() + self.timeout
        passed, failure = 0, ""
        if tests.scripts:
            run = self._sandbox.run(program, deadline, tests=tests.scripts)
            passed, failure = run.passed, run.failure
        for given, expected in tests.pairs:
            if (failure and not self.partial) or time.monotonic() > deadline:
                break
            run = self._sandbox.run(program, deadline, stdin=given)
            if not run.failure and _lines(run.output) == _lines(expected):
                passed += 1
            elif not failure:
                failure = run.failure or f"expected {expected!r:.200}, not {run.output!r:.200}"
        total = len(tests.scripts) + len(tests.pairs)
        score = passed / total if self.partial else float(passed == total)
        return score, f"Passed {passed} of {total}\n{failure}".strip()


def program_in(reply: str, tests: Tests) -> str:
    """Returns the last block of Python, or the whole reply if it has no block.

    Tests that call the program get the last block with a definition: a later one shows its use.
    """
    fenced = _FENCED.findall(reply)
    named = [code for language, code in fenced if language.lower().startswith("py")]
    blocks = list(map(textwrap.dedent, named or [code for name, code in fenced if not name]))
    defining = [block for block in blocks if tests.scripts and _DEFINES.search(block)]
    return (defining or blocks or [reply])[-1]


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]
