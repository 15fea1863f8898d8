"""What every `paceline` process sets up before its command runs."""

import subprocess
import sys

NAME = "THP_MEM_ALLOC_ENABLE"
PRINT_IT = f"""
import os
from paceline.cli import commands

def app():
    print(os.environ.get({NAME!r}))
    raise SystemExit(0)

commands.app = app
commands.main()
"""


def test_a_command_gets_huge_pages_and_the_users_choice_wins(monkeypatch):
    def seen():
        return subprocess.check_output([sys.executable, "-c", PRINT_IT], text=True, timeout=60)

    monkeypatch.delenv(NAME, raising=False)
    assert seen() == "1\n"
    monkeypatch.setenv(NAME, "0")
    assert seen() == "0\n"
