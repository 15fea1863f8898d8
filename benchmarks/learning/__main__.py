"""Held-out accuracy against steps and seconds: Paceline beside TRL, from one pre-trained model."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.learning import table, workload
from benchmarks.learning.arms import ARMS, PEER
from benchmarks.learning.curves import load_curves
from benchmarks.learning.pretrain import pretrained
from benchmarks.learning.run import Run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    add = parser.add_argument
    add("--only", choices=ARMS, nargs="+", default=list(ARMS), help="the arms to run")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--steps", type=int, default=workload.STEPS, help="of GRPO, in tens")
    add("--lr", type=float, default=workload.LR, help="of GRPO, for both sides")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for Paceline's arms")
    add("--jobs", type=int, default=1, help="runs at once; above 1, they are not timed")
    add("--work", type=Path, default=Path("runs/benchmarks/learning"), help="for scratch")
    add("--results", type=Path, help="for a JSON file a run; by default results/ in --work")
    add("--report", action="store_true", help="train nothing, and report the results so far")
    add("--chart", type=Path, help="an SVG file in which to draw the curves")
    options = parser.parse_args()
    if options.steps < 1 or options.steps % workload.EVAL_EVERY:
        parser.error(f"--steps must be a positive multiple of {workload.EVAL_EVERY}")
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    options.work = options.work.absolute()
    options.results = options.results or options.work / "results"
    return options


def pending_runs(options: argparse.Namespace) -> list[Run]:
    """Returns the runs that have no result, by seed, so that an early end leaves every arm one."""
    runs = []
    for seed in dict.fromkeys(options.seeds):
        for arm in dict.fromkeys(options.only):
            settings = options.steps, options.lr, [] if arm == PEER else options.set
            runs.append(Run(arm, seed, *settings, options.work, options.results))
    return [run for run in runs if not run.is_done()]


def train(runs: list[Run], model: Path, jobs: int) -> list[Run]:
    """Returns the runs that failed. Models are scored between runs, so as to slow none."""
    pretraining, failed = pretrained(model), []
    with ThreadPoolExecutor(jobs) as pool:
        for start in range(0, len(runs), jobs):
            together = runs[start : start + jobs]
            durations = list(pool.map(lambda run: run.train(model), together))
            for run, seconds in zip(together, durations, strict=True):
                if seconds is None:
                    print(f"{run.name} failed:\n{run.log.read_text()[-2000:]}", file=sys.stderr)
                    failed.append(run)
                else:
                    run.record(pretraining, seconds, is_timed=len(together) == 1)
    return failed


def main() -> None:
    options = parse_arguments()
    runs = [] if options.report else pending_runs(options)
    failed = train(runs, options.work / "model", options.jobs) if runs else []
    if curves := load_curves(options.results):
        print(table.describe(curves))
        if options.chart:
            from benchmarks.learning import chart  # Only this needs matplotlib.

            chart.draw(curves, options.chart)
    if failed:
        sys.exit(f"These runs failed: {', '.join(str(run.log) for run in failed)}")
    if not curves:
        sys.exit(f"{options.results} holds no results")


if __name__ == "__main__":
    main()
