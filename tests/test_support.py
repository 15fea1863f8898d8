"""The helpers that other tests wait with."""

import sys

from tests.support.project import Process, wait_until

HALF_A_LINE = """
import pathlib, time

print("first\\naddress", end="", flush=True)
while not pathlib.Path("go on").exists():
    time.sleep(0.01)
print(" here\\nlast words", end="")
"""


def test_a_process_shows_whole_lines_while_it_runs_and_all_once_it_has_ended(tmp_path):
    process = Process([sys.executable, "-c", HALF_A_LINE], tmp_path / "log", tmp_path, cold=True)
    try:
        wait_until(lambda: "address" in process.log.read_text(), "half a line")
        assert process.output == "first\n"
    finally:
        (tmp_path / "go on").touch()
    assert process.finish() == "first\naddress here\nlast words"
