"""Support for tests whose lease is short, so that a slow machine may evict a healthy replica.

Such an eviction must cost the run nothing, and must not pass for the one that the test causes.
"""

import re

from tests.support.project import wait_until

LEASE = 3
SHORT_LEASE = {"rollout.lease": LEASE, "rollout.max_retries": 100, "refit.timeout": 10 * LEASE}
SUFFIX = r"(\+\d+)?"
"""Matches what is added to the name of a replica that rejoins before its eviction."""


def mark(process, start=None):
    """Returns a function that waits for a pattern in what the process logs from now, or `start`."""
    start = len(process.output) if start is None else start

    def wait_for(pattern):
        def seen():
            assert process.poll() is None, process.output
            return re.search(pattern, process.output[start:])

        wait_until(seen, pattern)

    return wait_for


def wait_until_serving(project, name):
    wait_until(lambda: any(re.fullmatch(name + SUFFIX, n) for n in project.serving()), name)


def wait_until_evicted(project, name):
    def is_gone():
        status = project.status()
        return status and not any(re.fullmatch(name + SUFFIX, r.name) for r in status.replicas)

    wait_until(is_gone, f"the eviction of {name}")
