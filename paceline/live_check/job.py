"""Does the live check's two steps in a Slurm job, whose script starts the run between them."""

from pathlib import Path

from paceline.config import Config
from paceline.live_check.examiner import Examiner
from paceline.live_check.report import Report
from paceline.live_check.scratch import Scratch


def run_step(step: str, root: Path, real: Config) -> None:
    report, scratch, on_gpus = Report(), Scratch(root), bool(real.slurm.gpus_per_node)
    if step == "prepare":
        report.begin(real)
        scratch.prepare(real, on_gpus)
        return
    examiner = Examiner(real, scratch, report, on_gpus)
    examiner.run()
    examiner.stop()  # Or it could still write into the folder.
    scratch.tidy(keeps_logs=bool(report.failures))
    report.end(scratch.logs)
