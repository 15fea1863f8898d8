"""Finds what on this machine would fail a run later. Imports no torch."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from paceline.checks.gpus import MIB, Gpu
from paceline.checks.preflight import check_packages
from paceline.config import Config
from paceline.errors import PacelineError, first_line
from paceline.extras import require_installed
from paceline.models.memory import GIB, Memory
from paceline.net.address import listen, split_address
from paceline.net.auth import check_exposure

SHARED_MEMORY = Path("/dev/shm")

_LEAST_SHARED_MEMORY = GIB
_OLDEST_DRIVER = {12: 525, 13: 580}  # For each major release of CUDA.
_EXTRAS = {"vllm": "vllm", "megatron": "megatron-core"}


@dataclass(frozen=True)
class Finding:
    """A problem with this machine. If it is fatal, a run could not start here."""

    text: str
    is_fatal: bool = False


def is_meant_for_elsewhere(config: Config, gpus: list[Gpu]) -> bool:
    """Returns whether the run is for other machines, as on a cluster's login node."""
    is_for_slurm = bool(config.slurm.model_fields_set)
    return is_for_slurm or config.rollout.nodes > 1 or (not gpus and _wants_gpus(config))


def inspect(config: Config, gpus: list[Gpu], parameters: int, memory: Memory) -> list[Finding]:
    return [
        *_refusal(lambda: check_exposure(config.trainer.listen)),
        *_refusal(lambda: check_packages(config)),
        *_engine(config),
        *_ports(config),
        *_gpus(config, gpus),
        *_gpu_memory(config, gpus, memory),
        *_shared_memory(),
        *_disk(config, parameters),
        *_nccl_wheels(gpus),
        *_versions(),
    ]


def _wants_gpus(config: Config) -> bool:
    return (
        config.trainer.needs_megatron
        or config.rollout.engine not in ("auto", "transformers")
        or config.refit.transport in ("nccl", "ipc")
        or max(config.trainer.ranks, config.rollout.ranks) > 1
    )


def _refusal(check: Callable[[], object]) -> Iterator[Finding]:
    try:
        check()
    except PacelineError as error:
        yield Finding(str(error), is_fatal=True)


def _engine(config: Config) -> Iterator[Finding]:
    engine = "megatron" if config.rollout.needs_megatron else config.rollout.engine
    if engine in _EXTRAS:
        yield from _refusal(lambda: require_installed(engine, "rollout.engine"))


def _ports(config: Config) -> Iterator[Finding]:
    trainer = config.trainer
    for key, address in ("listen", trainer.listen), ("prometheus", trainer.prometheus):
        if address:
            host, port = split_address(address)
            try:
                listen(host, port).close()
            except OSError as error:
                cause = first_line(error).partition(" (while")[0].rpartition("] ")[2]
                yield Finding(f"trainer.{key}: cannot listen on {address}: {cause}", is_fatal=True)


def _gpus(config: Config, gpus: list[Gpu]) -> Iterator[Finding]:
    if not gpus:
        if _wants_gpus(config):
            yield Finding("these settings are meant for GPUs, and this machine shows none")
        return
    for what, ranks in [
        ("the trainer", config.trainer.ranks),
        ("a replica", config.rollout.ranks // config.rollout.nodes),
    ]:
        if ranks > len(gpus):
            yield Finding(f"{what} needs {ranks} GPUs, and this machine shows {len(gpus)}")
    for gpu in gpus:
        if gpu.used > gpu.memory / 10:
            yield Finding(f"GPU {gpu.name} has {size(gpu.used)} of {size(gpu.memory)} in use")
    if not (cuda := _torch_cuda_version()):
        yield Finding("this torch is not built for CUDA, so the GPUs would stay idle")
    elif 0 < gpus[0].driver < _OLDEST_DRIVER.get(cuda, 0):
        yield Finding(
            f"torch is built for CUDA {cuda}, which needs driver {_OLDEST_DRIVER[cuda]} or later, "
            f"not {gpus[0].driver}: see docs/install.md",
            is_fatal=True,
        )


def _gpu_memory(config: Config, gpus: list[Gpu], memory: Memory) -> Iterator[Finding]:
    """Warns of too little memory. It is never fatal, as it is an estimate."""
    least = min((gpu.memory for gpu in gpus), default=0)
    needs = {"the trainer": memory.trainer, "a replica": memory.replica}
    if config.rollout.colocate == "side_by_side":
        needs = {"the trainer beside a replica": memory.side_by_side(1, least)}
    for what, needed in needs.items():
        if 0 < least < needed:
            yield Finding(
                f"{what} needs about {size(needed)} of a GPU that has {size(least)}: "
                "spread it over more GPUs, or lower model.max_length"
            )


def _torch_cuda_version() -> int:
    """Returns the major release of CUDA that torch is built for, or 0."""
    spec = importlib.util.find_spec("torch")
    text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    return int(found[1]) if (found := re.search(r"^cuda\b.* = ['\"](\d+)", text, re.M)) else 0


def _shared_memory() -> Iterator[Finding]:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    if free < _LEAST_SHARED_MEMORY:
        yield Finding(
            f"{SHARED_MEMORY} has only {size(free)} free, and NCCL and vLLM can crash with under "
            f"{size(_LEAST_SHARED_MEMORY)}: in Docker, set --shm-size or shm_size"
        )


def _disk(config: Config, parameters: int) -> Iterator[Finding]:
    folder = next(p for p in (config.run.dir, *config.run.dir.parents) if os.path.exists(p))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        yield Finding(f"run.dir: {folder} is not a folder that you can write to", is_fatal=True)
        return
    # Weights and two moments in fp32. A new checkpoint is written before an old one is deleted.
    every = config.run.checkpoint_every
    held = min(config.run.keep_checkpoints + 1, -(-config.grpo.steps // every) if every else 1)
    needed = parameters * (4 + (0 if config.lora.rank else 12 * held))
    if (free := shutil.disk_usage(folder).free) < needed:
        yield Finding(
            f"run.dir: {folder} has {size(free)} free, and the checkpoints and the final model "
            f"take about {size(needed)}"
        )


def _nccl_wheels(gpus: list[Gpu]) -> Iterator[Finding]:
    wheels = [name for cuda in (11, 12, 13) if _version(name := f"nvidia-nccl-cu{cuda}")]
    if len(wheels) > 1:
        yield Finding(
            f"{' and '.join(wheels)} write the same libnccl.so.2: uninstall them, and install "
            "the one that matches torch again",
            is_fatal=bool(gpus),
        )


def _versions() -> Iterator[Finding]:
    """Checks installed versions against what Paceline, torch and vLLM require."""
    extras = ["", *(extra for extra, package in _EXTRAS.items() if _version(package))]
    if (_version("vllm") or "").startswith("0.35."):
        extras[extras.index("vllm")] = "vllm35"
    for owner in filter(_version, ["paceline", "torch", "vllm"]):
        for wanted in map(Requirement, importlib.metadata.requires(owner) or ()):
            applies = not wanted.marker or any(wanted.marker.evaluate({"extra": e}) for e in extras)
            found = applies and _version(wanted.name)
            if found and not wanted.specifier.contains(found, prereleases=True):
                yield Finding(f"{owner} needs {wanted.name}{wanted.specifier}, not {found}")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def size(count: int) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count // MIB} MiB"
