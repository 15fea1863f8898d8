"""Defines what `paceline slurm` asks the cluster for."""

import posixpath
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from paceline.config.base import Count, Name, Natural, Positive, Section, checked


def _checked_hours(hours: Any) -> Any:
    if isinstance(hours, str) and ":" in hours:  # To sbatch, 1:30 is a minute and a half.
        raise ValueError(f"should be a number of hours, such as 1.5, not {hours!r}")
    return hours


_FLAG = re.compile(r"--[^ =]*(=.*)?")  # "--exclusive", "--comment=a b"
Line = Annotated[Name, checked(str.isprintable, "{!r} is not one line of printable text")]
Flag = Annotated[Line, checked(_FLAG.fullmatch, "{!r} is not of the form --name or --name=value")]
Mount = Annotated[Line, checked(posixpath.isabs, "{!r} is not an absolute path")]
Hours = Annotated[Positive, Field(le=8760), BeforeValidator(_checked_hours)]


class SlurmConfig(Section):
    partition: Line | None = None
    """Default: the cluster's."""
    account: Line | None = None
    """Default: the cluster's."""
    hours: Hours | None = None
    """The time limit. Default: the partition's."""
    gpus_per_node: Natural = 8
    """Most GPUs to use on a node. With 0, the trainer and each replica get CPU nodes to
    themselves."""
    trainer_nodes: Count | None = None
    """Nodes over which `trainer.ranks` are spread evenly. Default: as few as will do."""
    cpus_per_node: Count | None = None
    """Default: whole nodes, shared with no other job."""
    memory_gib: Count | None = None
    """For each node. Default: all of a whole node's, or else the cluster's default."""
    grace: Annotated[Count, Field(le=65535)] = 300
    """Seconds before the time limit at which the trainer is told to checkpoint."""
    max_requeues: Natural = 20
    """How often a job queues itself again, after pre-emption or at its time limit."""
    container: Line | None = None
    """An image with `paceline` in it. Default: none; the nodes use this Python environment."""
    container_runtime: Literal["pyxis", "apptainer"] = "pyxis"
    """What runs the image."""
    mounts: tuple[Mount, ...] = ()
    """Paths that the container sees, besides the working, the config's and the run's folder."""
    options: tuple[Flag, ...] = ()
    """More options for sbatch, such as `--constraint=h100`."""

    def _conflicts(self) -> dict[str, object]:
        return {
            "mounts and container_runtime need slurm.container":
                not self.container and (self.mounts or self.container_runtime != "pyxis"),
            "hours must be at least twice slurm.grace, or little time is left to train":
                self.hours and self.hours * 3600 < 2 * self.grace,
        }  # fmt: skip
