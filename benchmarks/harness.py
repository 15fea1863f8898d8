"""Runs Paceline as a user would, and watches the GPU's memory."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from paceline.run_folder import RunFolder

PACELINE = [sys.executable, "-m", "paceline"]


def hardware() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def fresh_folder(config: Path, name: str) -> RunFolder:
    shutil.rmtree(config.parent / name, ignore_errors=True)
    return RunFolder(config.parent / name)


def train(config: Path, name: str, *overrides: str) -> list[dict]:
    """The run's metrics, one row a step."""
    folder = fresh_folder(config, name)
    subprocess.run([*PACELINE, "train", config, f"run.dir={folder.root}", *overrides], check=True)
    return folder.read_metrics()


@contextlib.contextmanager
def peak_gpu_gib(into: dict) -> Iterator[None]:
    """Of the whole device, over all processes, sampled five times a second."""
    if not torch.cuda.is_available():
        yield
        return
    query = [
        "nvidia-smi",
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
        "-lms",
        "200",
    ]
    with tempfile.TemporaryFile() as samples, subprocess.Popen(query, stdout=samples) as watcher:
        try:
            yield
        finally:
            watcher.terminate()
        watcher.wait()
        samples.seek(0)
        into["peak GiB"] = round(max(map(int, samples.read().split())) / 1024, 1)
