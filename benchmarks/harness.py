"""Runs Paceline as a user would, and watches the GPU's memory."""

import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from paceline.run_folder import RunFolder
from paceline.torch_utils.devices import default_device, synchronize

PACELINE = [sys.executable, "-m", "paceline"]


def hardware() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


class Ceilings:
    """What this device does at best: a large matrix product, and a large copy."""

    def __init__(self) -> None:
        device = default_device()
        side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (256, torch.float32)
        a, b = torch.randn(2, side, side, device=device, dtype=dtype)
        source, copy = torch.zeros(2, 8 * side * side, device=device, dtype=dtype)
        self.operations = 2 * side**3 / _seconds(lambda: a @ b, device)
        self.bytes = 2 * source.nbytes / _seconds(lambda: copy.copy_(source), device)
        a = b = source = copy = None
        torch.cuda.empty_cache()

    def floor(self, operations: float, moved_bytes: float = 0) -> float:
        """The seconds that this much work must take."""
        return max(operations / self.operations, moved_bytes / self.bytes)

    def __str__(self) -> str:
        return f"{self.operations / 1e12:,.0f} TFLOP/s and {self.bytes / 1e12:.2f} TB/s"


def _seconds(work: Callable[[], object], device: torch.device, turns: int = 200) -> float:
    """Of one turn in many, as a GPU slows its clock under a lasting load."""
    work()
    synchronize(device)
    began = time.perf_counter()
    for _ in range(turns):
        work()
    synchronize(device)
    return (time.perf_counter() - began) / turns


def spread(values: list[float], form: str = ",.0f") -> str:
    """The median, with the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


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
