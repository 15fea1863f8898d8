"""Says which rank a process is, and starts ranks. Imports no torch."""

import os
import subprocess
import sys
from dataclasses import dataclass

from paceline.errors import PacelineError
from paceline.processes import PACELINE, tied_to_this_process

START_SECONDS = 900
"""All ranks have this long to show up, on every machine."""
STORE_FD = "PACELINE_STORE_FD"
"""The variable that names an inherited file, in which ranks then meet instead of at a port."""


@dataclass(frozen=True)
class RankInfo:
    """Identifies one process among the ranks of a service."""

    rank: int
    world_size: int
    local_rank: int
    host: str
    """The rendezvous is at this host and port, on rank 0's machine."""
    port: int

    @property
    def env(self) -> dict[str, str]:
        """The variables that torchrun would set for this rank."""
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"
        return dict(zip(names, map(str, vars(self).values()), strict=True))

    def start(self, store_fd: int | None = None) -> subprocess.Popen[bytes]:
        """Starts this rank as a process on this machine."""
        command = [*PACELINE, "rank"]
        tie = tied_to_this_process(self.env)
        if store_fd is not None:
            tie["env"][STORE_FD] = str(store_fd)
            tie["pass_fds"].append(store_fd)
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, **tie)


def rank_from_environment(ranks: int = 0) -> RankInfo | None:
    """Returns this process's rank under torchrun, or under an srun of exactly `ranks` tasks."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        numbers = env["RANK"], env["WORLD_SIZE"], env.get("LOCAL_RANK", "0")
    elif ranks > 1 and env.get("SLURM_STEP_NUM_TASKS") == str(ranks):
        numbers = env["SLURM_PROCID"], str(ranks), env["SLURM_LOCALID"]
    else:
        return None
    rank, size, local_rank = map(int, numbers)
    if size == 1:
        return None
    if not (env.get("MASTER_ADDR") and env.get("MASTER_PORT", "").isdecimal()):
        raise PacelineError("set MASTER_ADDR and MASTER_PORT to a free port on rank 0's machine")
    return RankInfo(rank, size, local_rank, env["MASTER_ADDR"], int(env["MASTER_PORT"]))
