"""Runs untrusted Python under bubblewrap, with nothing of this machine but the interpreter."""

import contextlib
import json
import os
import secrets
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from paceline.errors import PacelineError
from paceline.rewards.code.seccomp import seccomp_filter
from paceline.rewards.errors import RewardError

MAX_THREADS = 64
_POLL_SECONDS, _START_SECONDS = 0.02, 60
_HARNESS = Path(__file__).with_name("harness.py")
_PYTHON = os.path.realpath(sys.executable)
_ISOLATION = (
    "--unshare-all --unshare-user --uid 65534 --gid 65534 --cap-drop ALL --hostname sandbox "
    "--die-with-parent --new-session --as-pid-1"
)
# The real devices are left out, as a sandbox that root started could change their permissions.
_DEVICES = "--symlink /tmp/.null /dev/null --symlink /tmp/.stdin /dev/stdin"
_VARIABLES = {"LANG": "C.UTF-8", "HOME": "/tmp", "PYTHONHASHSEED": "0"}
_VARIABLES |= {"OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}  # Both save address space.


class Run(NamedTuple):
    """What became of one program."""

    output: str
    passed: int
    """This many of its tests passed."""
    failure: str
    """This is empty if it ended well, and passed every test."""


class Sandbox:
    """Gives each program one process, no network, and an empty folder in memory."""

    def __init__(self, memory_bytes: int, output_bytes: int, site_packages: bool) -> None:
        """Raises a PacelineError unless a program can be run."""
        if not (bwrap := shutil.which("bwrap")):
            raise PacelineError(
                "the code reward needs a sandbox, and bwrap is not on PATH: install bubblewrap"
            )
        packages = list(filter(os.path.isdir, site.getsitepackages())) if site_packages else []
        self._job = {"memory": memory_bytes, "output": output_bytes, "packages": packages}
        self._filter = seccomp_filter()
        scratch = ["--size", str(output_bytes), "--tmpfs", "/tmp", "--chdir", "/tmp"]
        self._command = [bwrap, *_ISOLATION.split(), *scratch, *_mounts(packages)]
        if failure := self.run("", time.monotonic() + _START_SECONDS, tests=["pass"]).failure:
            raise PacelineError(f"an empty program fails in the sandbox: {failure}")

    def run(self, program: str, deadline: float, stdin: str = "", tests: Sequence[str] = ()) -> Run:
        """Runs a program as `__main__`, or imports it and runs `tests`. `deadline` is monotonic."""
        # Only the harness knows this token, so neither an exit nor any output can pass a test.
        token = secrets.token_hex(16)
        job = self._job | {"program": program, "stdin": stdin, "tests": tests, "token": token}
        with contextlib.ExitStack() as files:
            contents = json.dumps(job).encode(), self._filter, b"", b"", b""
            given, rules, output, errors, info = (files.enter_context(_file(c)) for c in contents)
            report, harness_end = map(files.enter_context, _pipe())
            fds = rules.fileno(), info.fileno(), harness_end.fileno()
            command = [*self._command, "--seccomp", str(fds[0]), "--info-fd", str(fds[1])]
            command += [_PYTHON, "-sSB", "/harness.py", str(fds[2])]
            process = subprocess.Popen(
                command, stdin=given, stdout=output, stderr=errors, pass_fds=fds, env=_VARIABLES
            )
            try:
                broken_limit = _watch(process, info, deadline)
            finally:
                process.kill()
                process.wait()
            reported, said = report.read() or b"", _read(errors)[-1000:].strip()
            if not broken_limit and not reported.startswith(b"ready"):
                raise RewardError(
                    f"the sandbox cannot start: {said}. It takes bubblewrap 0.7 or later, and "
                    "leave to create user namespaces"
                )
            # Its threads may break a limit after its tests have passed.
            passed = 0 if broken_limit else int(reported.partition(token.encode())[2][:8] or 0)
            is_good = not process.returncode and passed == len(tests)
            failure = broken_limit or ("" if is_good else said or "it exited early")
            return Run(_read(output), passed, failure)


def _mounts(packages: list[str]) -> list[str]:
    """Returns the arguments that show the interpreter and its libraries, all read-only."""
    standard, libraries = sysconfig.get_path("stdlib"), Path(sys.base_prefix, "lib")
    shown = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", standard, _PYTHON]
    if libraries != Path("/usr/lib"):  # It may be ~/.local/lib, which holds much else.
        shown += map(str, libraries.glob("lib*.so*"))
    mounts = [word for path in shown for word in ("--ro-bind-try", path, path)]
    if os.path.isdir(hidden := f"{standard}/site-packages"):
        mounts += ["--tmpfs", hidden, "--remount-ro", hidden]
    mounts += [word for path in packages for word in ("--ro-bind", path, path)]
    mounts += ["--ro-bind", str(_HARNESS), "/harness.py", *_DEVICES.split()]
    return [*mounts, "--remount-ro", "/"]


def _watch(process: subprocess.Popen[bytes], info: IO[bytes], deadline: float) -> str:
    """Waits for the program to end, or returns the limit that it broke.

    Threads are counted here because the kernel's own limit does not bind root.
    """
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
            return ""
        with contextlib.suppress(ValueError, psutil.Error):  # It is starting, or has ended.
            if psutil.Process(json.loads(_read(info))["child-pid"]).num_threads() > MAX_THREADS:
                return f"it started over {MAX_THREADS} threads"
    return "it ran out of time"


def _file(content: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    return open(reading, "rb"), open(writing, "wb")


def _read(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
