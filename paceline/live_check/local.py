"""Runs the live check on this machine."""

import concurrent.futures
import os
import signal
import threading
from pathlib import Path

from paceline.checks.gpus import find_gpus
from paceline.config import Config, load_config
from paceline.errors import PacelineError, Stopped
from paceline.launch.local import Launcher, Screen, check_local, prepare
from paceline.launch.placement import place
from paceline.launch.resources import fit_to_gpus
from paceline.live_check.examiner import Examiner
from paceline.live_check.report import Report
from paceline.live_check.scratch import Scratch
from paceline.run_folder import check_prefix

_TO_NAME_LINKS = {"NCCL_DEBUG": "INFO", "PYTHONUNBUFFERED": "1"}
"""With these, NCCL names each link in the log of the process that uses it."""


class _Run(Screen):
    """Launches the check's run without a word, and ends it once the examiner is done."""

    def __init__(self, scratch: Scratch) -> None:
        config, self._scratch = load_config(scratch.config), scratch
        self._launcher = Launcher(config, prepare(config), self, _TO_NAME_LINKS)
        self._examined = concurrent.futures.Future[None]()

    def examine(self, examiner: Examiner) -> None:
        threading.Thread(target=self._examine, args=[examiner], daemon=True).start()
        try:
            self._launcher.run("trainer", [str(self._scratch.config)])
        except Stopped:
            if self._launcher.signals and not self._examined.done():
                raise PacelineError("the live check was stopped") from None
            self._scratch.ended.write_text("the trainer was stopped")
        except PacelineError as error:  # The end of a log follows its first line.
            self._scratch.ended.write_text(str(error).partition(". Its log")[0], "utf-8")
        self._examined.result()  # Each of its waits has a deadline.

    def _examine(self, examiner: Examiner) -> None:
        try:
            examiner.run()
            self._examined.set_result(None)
        except Exception as error:
            self._examined.set_exception(error)

    def say(self, text: str) -> None:
        """Shows nothing, as the examiner reads the logs."""

    def refresh(self, status: object) -> None:
        if self._examined.done() or self._launcher.signals:
            self._launcher.signals.append(signal.SIGTERM)  # The second skips the last checkpoint.


def check_live(real: Config) -> None:
    """Prints the report, and raises if a part of it has failed."""
    check_local(real)
    gpus = find_gpus()
    if not gpus and real.slurm.model_fields_set - {"grace"}:
        raise PacelineError(
            "this config is for Slurm, and there is no GPU here: "
            "use paceline slurm CONFIG -- check --live"
        )
    # For the real model, as the stand-in would fit in any case.
    real = fit_to_gpus(real, place(real, len(gpus), one_node=True), gpus)
    report, scratch = Report(), Scratch(Path(check_prefix(real.run.dir) + os.urandom(4).hex()))
    report.begin(real)
    try:
        scratch.prepare(real, bool(gpus))
        _Run(scratch).examine(Examiner(real, scratch, report, bool(gpus)))
    finally:
        scratch.tidy(keeps_logs=bool(report.failures))
    report.end(scratch.logs)
