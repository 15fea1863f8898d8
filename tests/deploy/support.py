"""What several tests of deployment use."""

import time

from tests.support.project import wait_until

AWKWARD = (
    """it's "a" $(touch x) `touch x` $HOME * \\ #%j {{x}} é\r\n#SBATCH --nodes=9 \u201cb\u201d"""
)

_HELD = """
import pathlib

def held(completion_ids, **columns):
    while not pathlib.Path(__file__).with_name("released").exists():
        time.sleep(0.1)
    return parity(completion_ids)
"""


def hold_rewards(project):
    """Keeps a run from ending, until the function that this returns is called."""
    with (project.root / "reward.py").open("a") as file:
        file.write(_HELD)
    project.set({"reward": "reward.py:held", "scoring.timeout": 900, "rollout.stall_timeout": 900})
    return (project.root / "released").touch


def poll(condition, what, seconds=300):
    """`wait_until`, for a condition that starts a program each time."""
    return wait_until(lambda: condition() or time.sleep(0.5), what, seconds)
