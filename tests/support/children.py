"""The processes that a run has started."""

import contextlib

import psutil

from tests.support.project import wait_until
from tests.support.warm import command_of


def working_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]


def descendants(process):
    """Also those that were forked warm, which are known by the folder that they work in."""
    return [p for p in working_in(psutil.Process(process.pid).cwd()) if p.pid != process.pid]


def child_with(process, argument):
    with contextlib.suppress(psutil.Error):
        return next((p for p in descendants(process) if argument in command_of(p)), None)


def assert_gone(processes, seconds=10):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert processes
    wait_until(lambda: not any(map(is_running, processes)), "every process to end", seconds)


def assert_none_left(project, seconds=10):
    wait_until(lambda: not working_in(project.root.resolve()), "every process to end", seconds)
