"""Decides which nodes and GPUs each process of a run gets. The launchers render the result."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.config import Config
from paceline.errors import PacelineError

MAX_REPLICAS = MAX_NODES = 1024


@dataclass(frozen=True)
class Process:
    """Says where all the ranks of a trainer or a replica run. Nodes and GPUs count from 0."""

    role: str
    ranks: int
    nodes: range
    gpus: Sequence[int]
    """It has these of the run's GPUs on each of its nodes."""

    def overlaps(self, other: "Process") -> bool:
        """Returns whether both have a rank on one GPU."""
        return bool({*self.nodes} & {*other.nodes} and {*self.gpus} & {*other.gpus})


def place(
    config: Config, gpus_per_node: int, *, one_node: bool = False, trains: bool = True
) -> list[Process]:
    """Returns the trainer, if the run `trains`, and then each replica.

    Where GPUs run out, it takes more nodes, or with `one_node` lets processes share GPUs.
    """
    rollout, ranks = config.rollout, config.trainer.ranks
    if one_node:
        return _on_one_node(config, range(gpus_per_node), trains)
    used: list[int] = []
    processes = []
    if trains:
        fewest = math.ceil(ranks / (gpus_per_node or ranks))
        even = (nodes for nodes in range(fewest, MAX_NODES + 1) if ranks % nodes == 0)
        nodes = config.slurm.trainer_nodes or next(even, ranks)
        processes.append(allocate("trainer", ranks, nodes, gpus_per_node, used))
    if rollout.replicas > MAX_REPLICAS:
        raise PacelineError(f"a job has at most {MAX_REPLICAS} replicas: add more with --join")
    if rollout.colocate != "auto":
        used.clear()  # The trainer's GPUs are given out again.
    for _ in range(rollout.replicas):
        processes.append(allocate("replica", rollout.ranks, rollout.nodes, gpus_per_node, used))
    return processes


def allocate(role: str, ranks: int, nodes: int, capacity: int, used: list[int]) -> Process:
    """Takes the first node with enough spare GPUs, or new nodes. Updates the GPUs `used` a node."""
    what = "a replica" if role == "replica" else f"the {role}"
    if ranks % nodes:
        raise PacelineError(f"{what} has {ranks} ranks, which {nodes} nodes cannot share evenly")
    gpus = ranks // nodes if capacity else 0
    if gpus > capacity:
        raise PacelineError(
            f"{what} needs {gpus} GPUs on a node, but slurm.gpus_per_node is {capacity}: "
            "spread it over more nodes"
        )
    roomy = (node for node, taken in enumerate(used) if taken + gpus <= capacity)
    first = next(roomy, len(used)) if gpus and nodes == 1 else len(used)
    if first + nodes > MAX_NODES:
        raise PacelineError(f"a job has at most {MAX_NODES} nodes")
    taken = used[first] if first < len(used) else 0
    used[first : first + nodes] = [taken + gpus] * nodes
    return Process(role, ranks, range(first, first + nodes), range(taken, taken + gpus))


def most_ranks_on_a_node(processes: list[Process]) -> int:
    ranks = Counter[int]()
    for process in processes:
        ranks.update(dict.fromkeys(process.nodes, process.ranks // len(process.nodes)))
    return max(ranks.values())


def _on_one_node(config: Config, gpus: range, trains: bool) -> list[Process]:
    rollout, processes = config.rollout, []
    if trains:
        processes.append(
            Process("trainer", config.trainer.ranks, range(1), gpus[: config.trainer.ranks])
        )
        spare = gpus[config.trainer.ranks :]
        if rollout.colocate == "auto" and len(spare) >= rollout.ranks:
            gpus = spare
    each = min(rollout.ranks, len(gpus))
    for index in range(rollout.replicas):
        own = [gpus[(index * each + rank) % len(gpus)] for rank in range(each)]
        processes.append(Process("replica", rollout.ranks, range(1), own))
    return processes
