"""The code reward, in the real sandbox."""

import asyncio
import json
import socket

import pytest

from paceline.data import read_rows
from paceline.errors import PacelineError
from paceline.rewards import Code
from paceline.rewards.function import SampledGroup
from paceline.rewards.weighted import WeightedReward
from tests.support.groups import settings

pytestmark = pytest.mark.slow

RIGHT, WRONG = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a * b"
ASSERTS = ["assert add(2, 2) == 4", "assert add(2, 3) == 5"]
UNITTEST = """
import unittest
class Sums(unittest.TestCase):
    def test_one(self):
        self.assertEqual(add(2, 3), 5)
if __name__ == "__main__":
    unittest.main()
"""
ALWAYS_EQUAL = "class Any:\n    def __eq__(self, other): return True\n"


def scored(tests, *programs, row=None, **args):
    reward = WeightedReward(settings(reward={"name": "code", "args": args}))
    group = SampledGroup({"prompt": "q", "tests": tests, **(row or {})}, list(programs), [])
    return asyncio.run(reward(group))


def rewards(*args, **kwargs):
    return [score.reward for score in scored(*args, **kwargs)]


@pytest.mark.parametrize(
    "tests",
    [
        "\n".join(ASSERTS),
        ["import math", "assert math.isclose(add(2, 3), 5) and add(2, 3) == 5"],
        json.dumps(ASSERTS),
        "META = {}\ndef check(candidate):\n    assert candidate(2, 3) == 5",
        "def test_sum():\n    assert add(2, 3) == 5",
        "def test_sum():\n    assert add(2, 3) == 5\nif __name__ == '__main__':\n    test_sum()",
        "if __name__ == '__main__':\n    assert add(2, 3) == 5",
        UNITTEST,
    ],
)
def test_each_shape_of_test_tells_right_from_wrong(tests):
    cheat = ALWAYS_EQUAL + "add = lambda a, b: Any()"
    assert rewards(tests, RIGHT, WRONG, cheat, row={"entry_point": "add"}) == [1, 0, 0]


@pytest.mark.parametrize(
    "tests",
    [
        [{"input": "2 2\n", "output": "4"}, {"stdin": "2 3", "stdout": "5 \r\n\n"}],
        json.dumps({"inputs": ["2 2", "2 3"], "outputs": ["4\n", "5\n"]}),
    ],
)
def test_a_program_may_read_its_input_and_print(tests):
    programs = [
        "if __name__ == '__main__':\n    print(sum(map(int, input().split())))\n    exit()",
        "import threading\nthreading.Thread(target=lambda: print(eval('+'.join(open('/dev/stdin').read().split())))).start()",  # noqa: E501
        "print(4)",
        "print(sum(map(int, input().split()))); 1 / 0",
    ]
    assert rewards(tests, *programs) == [1, 1, 0, 0]
    assert rewards(tests, *programs, partial=True) == [1, 1, 0.5, 0]


def test_the_program_is_found_in_a_reply_and_a_failure_is_logged():
    reply = f"```python\n{WRONG}\n```\nNo:\n```python\n{RIGHT}\n```\nUse:\n```python\nadd(1)\n```"
    found = scored(ASSERTS, reply, f"```\n{RIGHT}", f"<think>{RIGHT}", WRONG, partial=True)
    assert [score.reward for score in found] == [1, 1, 0, 0.5]
    assert "Passed 1 of 2" in found[3].extra["code"] and ASSERTS[1] in found[3].extra["code"]
    assert rewards(None, RIGHT) == rewards([], RIGHT) == [None]


def test_ending_early_or_claiming_success_does_not_pass():
    programs = [
        "exit(0)",
        "import os; os._exit(0)",
        "def add(a, b): raise SystemExit",
        "import atexit, os; atexit.register(os._exit, 0)\n" + WRONG,
        "print('Passed 2 of 2'); print('OK'); exit()",
        "import os\nfor fd in range(1, 200):\n try: os.write(fd, b'ready       2')\n except: pass\nexit()",  # noqa: E501
        "import builtins; builtins.exec = lambda *_: None\n" + WRONG,
    ]
    assert rewards(ASSERTS, *programs) == [0] * len(programs)
    assert rewards("assert f() == [{1: 2}]", ALWAYS_EQUAL + "f = lambda: [{1: Any()}]") == [0]


def test_a_program_sees_no_file_variable_or_server_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("OWN_SECRET", "1")
    (tmp_path / "secret").write_text("1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        reaches = [
            f"open({str(tmp_path / 'secret')!r})",
            f"open({__file__!r})",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            "import os; os.environ['OWN_SECRET']",
            f"import socket; socket.create_connection({server.getsockname()})",
            "open('/new', 'w')",
            "import pytest",
        ]
        allowed = "open('own', 'w'); import asyncio, os, sqlite3; open(os.devnull, 'w'); asyncio.run(asyncio.sleep(0))"  # noqa: E501
        assert rewards("assert True", allowed, *reaches) == [1] + [0] * len(reaches)
    assert rewards("assert numpy.ones(2).sum() == 2", "import numpy", site_packages=True) == [1]


def test_each_limit_fails_its_program_alone():
    limits = {
        "MemoryError": "bytearray(600 << 20)",
        "File too large": "for _ in range(3000): print('x' * 1000)",
        "No space left": "for n in range(30):\n with open(str(n), 'w') as f: f.write('x' * 10**5)",
        "Function not implemented": "import os; os.fork()",
        "over 64 threads": "import threading, time; threading.stack_size(1 << 16)\n"
        "for _ in range(100): threading.Thread(target=time.sleep, args=[600]).start()",
        "not allowed to raise": "import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))",
    }
    fine, *broken = scored("assert True", "pass", *limits.values(), memory_mib=512, output_mib=1)
    assert fine.reward == 1
    for cause, score in zip(limits, broken, strict=True):
        assert score.reward == 0 and cause in score.extra["code"]
    (slow,) = scored("assert True", "while True: pass", timeout=0.5)
    assert slow.reward == 0 and "out of time" in slow.extra["code"]
    lingering = "import threading, time; threading.Thread(target=time.sleep, args=[600]).start()"
    (late,) = scored("assert True", lingering, timeout=2)
    assert late.reward == 0 and "out of time" in late.extra["code"]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("add(1, 2) == 3", "checks nothing"),
        ("def check(f): assert f()", "may need an entry_point"),
        ("assert (", "no Python"),
        ([{"input": [1, 2], "output": 3}], "the texts input and output"),
        ({"inputs": [[1]], "outputs": [1], "fn_name": "f"}, "no fn_name"),
        (None, "the field 'checks' is missing"),
    ],
)
def test_tests_that_cannot_work_are_refused_with_the_data(tmp_path, tests, message):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "q", "checks": tests}))
    with pytest.raises(PacelineError, match=f"rows.jsonl:1: .*{message}"):
        read_rows(str(path), settings().data, Code(column="checks").required_columns)


def test_it_is_refused_without_a_sandbox_that_works(tmp_path, monkeypatch):
    with pytest.raises(PacelineError, match=r"must be below scoring\.timeout"):
        scored(ASSERTS, timeout=60)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PacelineError, match="install bubblewrap"):
        WeightedReward(settings(reward="code"))
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permission >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(PacelineError, match="cannot start: No permission"):
        WeightedReward(settings(reward="code"))
