"""Finds the GPUs that CUDA will show, without starting CUDA."""

import os
import re
import subprocess
from dataclasses import dataclass, replace

MIB = 1 << 20


@dataclass(frozen=True)
class Gpu:
    """Holds what nvidia-smi reports of a GPU. Sizes are bytes. Each number is 0 if unknown."""

    name: str
    """CUDA_VISIBLE_DEVICES knows it by this."""
    memory: int = 0
    used: int = 0
    driver: int = 0


def find_gpus() -> list[Gpu]:
    query = "--query-gpu=index,uuid,memory.total,memory.used,driver_version"
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        rows = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        rows = ""
    by_uuid = {}
    for index, uuid, *sizes, driver in re.findall(r"^(\d+), (\S+), (.+), (.+), (\d+)", rows, re.M):
        memory, used = (int(mib) * MIB if mib.isdecimal() else 0 for mib in sizes)
        by_uuid[uuid] = Gpu(index, memory, used, int(driver))
    return select(by_uuid, os.environ.get("CUDA_VISIBLE_DEVICES"))


def select(by_uuid: dict[str, Gpu], names: str | None) -> list[Gpu]:
    """Reads `names` as CUDA reads CUDA_VISIBLE_DEVICES, up to the first that is no GPU's.

    A process that was placed on such a name would run on the CPU.
    """
    if names is None:
        return list(by_uuid.values())
    selected = []
    for name in map(str.strip, names.split(",")):
        is_uuid = name.startswith("GPU-")
        found = [
            g for u, g in by_uuid.items() if (u.startswith(name) if is_uuid else g.name == name)
        ]
        # The query lists no MIG instances, and a container may lack nvidia-smi.
        if name.startswith("MIG-") or (not by_uuid and (is_uuid or name.isdecimal())):
            found = [Gpu(name)]
        if len(found) != 1:
            break
        selected.append(replace(found[0], name=name))
    return selected
