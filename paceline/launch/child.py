"""Runs one service as a child process, and reads its log."""

import re
import signal
import subprocess
from pathlib import Path

from paceline.errors import PacelineError
from paceline.processes import PACELINE, kill_tree, tied_to_this_process

_WARNING = re.compile(r"^[\d-]+ [\d:,]+ WARNING (.*)", re.MULTILINE)
_LINES_SHOWN = 30


class Tail:
    """Reads what is appended to a file, in whole lines."""

    def __init__(self, path: Path, *, from_start: bool = False) -> None:
        self._path = path
        self._offset = 0 if from_start or not path.exists() else path.stat().st_size

    def read(self) -> str:
        if not self._path.exists():
            return ""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data.decode(errors="replace")


class Child:
    """Runs one `paceline` process, which can be started again with the same log."""

    def __init__(self, name: str, arguments: list[str], env: dict[str, str], log: Path) -> None:
        self.name, self.log, self._arguments, self._env = name, log, arguments, env
        self.restarts = -1
        self.start()

    def start(self) -> None:
        self.restarts += 1
        self._warnings, self._all = Tail(self.log), Tail(self.log)
        command = [*PACELINE, *self._arguments]
        tie = tied_to_this_process(self._env)
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **tie
            )

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def warnings(self) -> list[str]:
        return _WARNING.findall(self._warnings.read())

    def finish(self, seconds: float) -> None:
        """Waits for the process, and raises unless it succeeds in time."""
        try:
            if self._process.wait(seconds):
                raise PacelineError(self.failure_report())
        except subprocess.TimeoutExpired:
            raise PacelineError(f"{self.name} took over {seconds:g} s") from None
        finally:
            self.kill()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        kill_tree(self._process.pid)
        self._process.wait()

    def describe_exit(self) -> str:
        status = self.status or 0
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else "failed"

    def failure_report(self) -> str:
        """Returns why it ended: its own error line if it has one, else the end of its log."""
        text = "\n" + self._all.read().rstrip()
        _, found, error = text.rpartition("\nerror: ")
        if found and self.status == 1:
            return f"{self.name}: {error}"
        end = "\n".join(text.split("\n")[-_LINES_SHOWN:]).strip()
        return f"{self.name} {self.describe_exit()}. Its log, {self.log}, ends:\n{end}".rstrip()
