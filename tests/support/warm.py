"""Real processes, forked from one that has imported torch and the rest. Each saves 10 s or more.

A warm process is no child of whoever asked for it, and tests of that, or of imports, start cold.
"""

import contextlib
import fcntl
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from paceline.processes import die_with_parent, tied_to_this_process
from paceline.storage import write_atomically

SOCKET = "WARM_SOCKET"
LIBRARIES = [
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.qwen3.modeling_qwen3",
    "peft",
    "megatron.core.models.gpt",
    "megatron.core.inference.engines",
    "vllm.v1.engine.core",
    "vllm.engine.arg_utils",
]
COLD = subprocess.Popen


class Warm:
    """What is needed of `subprocess.Popen`, for `python -m MODULE` in a session of its own."""

    def __init__(self, args, *, stdout=None, stderr=None, cwd=None, env=None, pass_fds=(), **_):
        self.args, self.returncode, self._link = args, None, socket.socket(socket.AF_UNIX)
        self._link.connect(os.environ.get(SOCKET) or _start())
        outputs = {1: stdout, 2: stderr}
        files = {
            fd: getattr(f, "fileno", lambda f=f, fd=fd: f or fd)() for fd, f in outputs.items()
        }
        files |= {fd: fd for fd in pass_fds}
        env = {**(env or os.environ), SOCKET: os.environ[SOCKET]}
        order = [list(map(str, args)), str(cwd or os.getcwd()), env, list(files)]
        socket.send_fds(self._link, [b"!"], list(files.values()))
        self._link.sendall(json.dumps(order).encode() + b"\n")
        self.pid = self._number(300)
        write_atomically(Path(f"{env[SOCKET]}.{self.pid}"), json.dumps(order[0]))

    def _number(self, seconds):
        if select.select([self._link], [], [], seconds)[0]:
            return int(self._link.recv(12))
        raise subprocess.TimeoutExpired(self.args, seconds)

    def wait(self, timeout=None):
        if self.returncode is None:
            self.returncode = self._number(timeout)
            self._link.close()
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)


def command_of(process):
    """A warm process shows the command line of the one that it was forked from."""
    note = Path(f"{os.getenv(SOCKET)}.{process.pid}")
    return json.loads(note.read_text()) if note.exists() else process.cmdline()


class _WarmForPaceline(COLD):
    def __new__(cls, args, *rest, **options):
        is_ours = args[0] == sys.executable and {"paceline", "tests.support.trapped"} & {*args[1:5]}
        return Warm(args, **options) if is_ours else super().__new__(cls)


def _start():
    os.environ[SOCKET] = f"{tempfile.mkdtemp()}/warm"
    with socket.create_server(os.environ[SOCKET], family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-W", "ignore", "-m", __name__]
        COLD(command, stdin=listener, stdout=subprocess.DEVNULL, **tied_to_this_process())
    return os.environ[SOCKET]


def _serve(listener):
    gc.disable()
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", VLLM_LOGGING_STREAM="ext://sys.stderr")
    for name in LIBRARIES:
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as link:
            if not os.fork():
                try:
                    _watch(link)
                finally:
                    os._exit(0)


def _watch(link):
    """Reports the new process's id, and then its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    files = socket.recv_fds(link, 1, 16)[1]
    command, cwd, env, numbers = json.loads(link.makefile().readline())
    if not (pid := os.fork()):
        os.setsid()
        aside = [fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 900) for file in files]
        link.close()
        for file, number in zip([os.open(os.devnull, 0), *aside], [0, *numbers], strict=True):
            os.dup2(file, number)
        os._exit(_run(command, cwd, env))
    link.sendall(b"%12d" % pid)
    link.sendall(b"%12d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _run(command, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, subprocess.Popen = command[command.index("-m") + 1 :], _WarmForPaceline
    sys.path[:1] = ([] if "-P" in command else [cwd]) + env["PYTHONPATH"].split(os.pathsep)
    sys.stdout.reconfigure(write_through=True)
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        return int(exit.code or 0)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    _serve(socket.socket(fileno=0))
