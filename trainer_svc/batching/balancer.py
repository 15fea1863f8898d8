"""Groups micro-batches into rounds of about equal cost, as each round waits for its slowest."""

import bisect
from collections.abc import Iterable

from paceline.models.dims import ModelDims
from trainer_svc.batching.packing import MicroBatch, repacked

_NEAR = 0.8
"""The cheapest micro-batch of a round costs at least this part of what the dearest does.
Nearer to 1, more of them would be held back until the step's last group has come."""


def pair_cost(dims: ModelDims) -> float:
    """Returns the operations for a token to attend to another, over those of its linear layers."""
    experts = dims.expert_parameters * dims.num_experts_per_tok // max(dims.experts, 1)
    return (
        2 * dims.kv_layers * dims.heads * dims.head_size / max(dims.dense_parameters + experts, 1)
    )


class Balancer:
    """Holds micro-batches back until `count` of them cost about the same."""

    def __init__(self, count: int, pair_cost: float) -> None:
        self._count, self._pair_cost = count, pair_cost
        self._held: list[tuple[float, MicroBatch]] = []  # Cheapest first.

    def cost(self, micro_batch: MicroBatch) -> float:
        """Returns the work of a micro-batch, in tokens that would attend to nothing."""
        return micro_batch.size + self._pair_cost * micro_batch.pairs()

    def add(self, micro_batches: Iterable[MicroBatch]) -> list[MicroBatch]:
        """Returns the rounds that these complete, one after another."""
        held, ready = self._held, []
        for micro_batch in micro_batches:
            bisect.insort(held, (self.cost(micro_batch), micro_batch), key=lambda one: one[0])
            for low in range(len(held) - self._count + 1):
                if held[low][0] >= _NEAR * held[low + self._count - 1][0]:
                    ready += [held.pop(low)[1] for _ in range(self._count)]
                    break
        return ready

    def flush(self) -> list[MicroBatch]:
        """Returns the rest, dearest first. A last round that is short is spread over all ranks."""
        rest, self._held = [one for _, one in reversed(self._held)], []
        whole = len(rest) - len(rest) % self._count
        return rest[:whole] + spread(rest[whole:], self._count)


def spread(micro_batches: list[MicroBatch], count: int) -> list[MicroBatch]:
    """Packs the completions anew, in order, into at most `count` that are as small as can be."""
    budgets = range(max((one.size for one in micro_batches), default=0))
    least = bisect.bisect_left(
        budgets, True, key=lambda n: len(repacked(micro_batches, n)) <= count
    )
    return repacked(micro_batches, least)
