"""Which of a job's nodes and GPUs the trainer and each replica get."""

import math
from dataclasses import dataclass

from paceline.config import Config
from paceline.errors import PacelineError

MAX_REPLICAS = MAX_NODES = 1024


@dataclass(frozen=True)
class Place:
    nodes: range
    gpus: range
    """The same on each of its nodes. Both count from 0, among the job's own."""


class Layout:
    def __init__(self, gpus_per_node: int) -> None:
        self._capacity = gpus_per_node
        self._used: list[int] = []
        self.nodes = self.gpus_per_node = 0
        """What the job must ask for."""

    def add(self, what: str, ranks: int, nodes: int) -> Place:
        """Takes spare GPUs where one node has enough of them, and otherwise new nodes."""
        if ranks % nodes:
            raise PacelineError(
                f"{what} has {ranks} ranks, which {nodes} nodes cannot share evenly"
            )
        gpus = ranks // nodes if self._capacity else 0
        if gpus > self._capacity:
            raise PacelineError(
                f"{what} needs {gpus} GPUs on a node, but slurm.gpus_per_node is {self._capacity}: "
                "spread it over more nodes"
            )
        roomy = (node for node, used in enumerate(self._used) if used + gpus <= self._capacity)
        new = len(self._used)
        first = next(roomy, new) if gpus and nodes == 1 else new
        if first + nodes > MAX_NODES:
            raise PacelineError(f"a job has at most {MAX_NODES} nodes")
        self._used += [0] * (first + nodes - new)
        taken = self._used[first]
        self._used[first : first + nodes] = [taken + gpus] * nodes
        self.nodes = max(self.nodes, first + nodes)
        self.gpus_per_node = max(self.gpus_per_node, taken + gpus)
        return Place(range(first, first + nodes), range(taken, taken + gpus))

    def add_trainer(self, config: Config) -> Place:
        ranks = config.trainer.ranks
        fewest = math.ceil(ranks / (self._capacity or ranks))
        even = (nodes for nodes in range(fewest, MAX_NODES + 1) if ranks % nodes == 0)
        return self.add("the trainer", ranks, config.slurm.trainer_nodes or next(even, ranks))

    def add_replicas(self, config: Config) -> list[Place]:
        rollout = config.rollout
        if rollout.replicas > MAX_REPLICAS:
            raise PacelineError(f"a job has at most {MAX_REPLICAS} replicas: add more with --join")
        if rollout.colocate != "auto":
            self._used = []  # The trainer's GPUs are given out again.
        return [
            self.add("a replica", rollout.ranks, rollout.nodes) for _ in range(rollout.replicas)
        ]
