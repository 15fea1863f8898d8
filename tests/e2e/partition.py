"""A replica is cut off by nftables, and comes back by itself. Needs root: `make test-partition`.

Trainer and replicas run in two network namespaces of the test's own, joined by a veth pair.
"""

import contextlib
import os
import re
import subprocess

import pytest

from paceline.errors import STOPPED
from tests.e2e import leases
from tests.support.history import check_history
from tests.support.project import wait_until

DROP_ALL = """
table inet cut {
    chain input { type filter hook input priority 0; iifname "link" drop; }
    chain output { type filter hook output priority 0; oifname "link" drop; }
}
"""


def run(*command, **options):
    subprocess.run(command, check=True, timeout=30, text=True, **options)


def is_member(log):
    """Reads the trainer's log, as its status cannot be asked from outside its namespace."""
    return len(re.findall(f"far{leases.SUFFIX} has joined", log)) > log.count("Lost far")


@pytest.fixture
def hosts():
    """For each of two hosts, the words that run a command on it."""
    names = [f"paceline-{os.getpid()}-{side}" for side in ("near", "far")]
    with contextlib.ExitStack() as stack:
        for name in names:
            run("ip", "netns", "add", name)
            stack.callback(run, "ip", "netns", "delete", name)
        pair = ["type", "veth", "peer", "name", "link", "netns", names[1]]
        run("ip", "-n", names[0], "link", "add", "name", "link", *pair)
        for number, name in enumerate(names, 1):
            run("ip", "-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "link")
            for device in "link", "lo":
                run("ip", "-n", name, "link", "set", "dev", device, "up")
        yield [["ip", "netns", "exec", name] for name in names]


def test_a_partition_heals_by_itself(hosts, project):
    near, far = ({"prefix": host, "env": {"PACELINE_INSECURE": "1"}} for host in hosts)
    project.set({"grpo.steps": 100_000, "reward": "reward.py:slow", "run.resume": True})
    project.set({"trainer.listen": "192.0.2.1:0", **leases.SHORT_LEASE})
    trainer = project.trainer(**near)
    project.replica("--name", "near", **near)
    cut_off = project.replica("--name", "far", **far)
    both = f"with far{leases.SUFFIX}, near"
    leases.mark(trainer, start=0)(both)

    trainer_says, replica_says = leases.mark(trainer), leases.mark(cut_off)
    wait_until(lambda: is_member(trainer.output), "far to be in the fleet")
    run(*far["prefix"], "nft", "-f", "-", input=DROP_ALL)
    trainer_says("Lost far")
    replica_says("Out of the fleet")
    project.wait_for_steps(5)
    trainer_says = leases.mark(trainer)
    run(*far["prefix"], "nft", "delete", "table", "inet", "cut")
    trainer_says(both)
    project.wait_for_steps(5)

    trainer.terminate()
    trainer.finish(STOPPED)
    project.set({"grpo.steps": project.step + 4})
    project.trainer(**near).finish()
    check_history(project)
