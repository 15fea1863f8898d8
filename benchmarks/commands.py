"""How long `paceline --help` takes, and `paceline status` of a live run. Needs no GPU."""

import argparse
import asyncio
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks import fleet, harness
from benchmarks.simulator import SleepingEngine
from paceline.run_folder import RunFolder


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(name, command, turns):
    """From the start of the process to its end. A first turn fills the caches."""
    walls, cpus = [], []
    for _ in range(1 + turns):
        began, before = time.monotonic(), children_cpu()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        walls.append(time.monotonic() - began)
        cpus.append(children_cpu() - before)
    wall, cpu = (harness.spread(times[1:], ".2f") for times in (walls, cpus))
    print(f"{name:<18}{wall} s, {cpu} CPU-s")


async def measure_status(config, turns):
    folder = RunFolder(config.parent / "run")
    async with fleet.running(config, folder, 2, "grpo.steps=1000000") as (_, until):
        await until(folder.read_metrics)
        command = [*harness.PACELINE, "status", folder.root]
        await asyncio.to_thread(measure, "paceline status", command, turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    turns = parser.parse_args().turns
    measure("Python alone", [sys.executable, "-c", ""], turns)
    measure("paceline --help", [*harness.PACELINE, "--help"], turns)
    fleet.use_engine(SleepingEngine)
    with tempfile.TemporaryDirectory() as work:
        uvloop.run(measure_status(fleet.prepare(Path(work)), turns))


if __name__ == "__main__":
    main()
