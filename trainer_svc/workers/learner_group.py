"""The learner as the loop sees it: one object, however many ranks stand behind it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from paceline.config import Config
from paceline.distributed.rank_info import given_place
from paceline.distributed.worker_group import Team
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights
from paceline.net.address import is_loopback, split_address
from paceline.types import Floats
from refit.plan import Plan
from refit.store import Shard, Store
from trainer_svc.batching.packing import Pack
from trainer_svc.learners.base import Learner, Pass
from trainer_svc.learners.registry import choose_learner
from trainer_svc.workers.learner_worker import Rank, Written
from trainer_svc.workers.sharded_snapshots import Spread

PACKS_A_STAGE = 4
"""A pipeline fills and empties once a call, so it gets this many packs for each later stage."""


class Ranks:
    """Lives on rank 0's learner thread. Its methods are a Learner's, for the whole trainer."""

    def __init__(self, own: Rank, team: Team, stages: int = 1) -> None:
        self._own, self.team = own, team
        self._lanes: list[int] = self._everywhere("lane")
        self.appetite = len(set(self._lanes)) * (1 + PACKS_A_STAGE * (stages - 1))
        """How many packs keep every rank busy."""

    @classmethod
    def alone(cls, learner: Learner) -> Self:
        return cls(Rank(learner), Team())

    @classmethod
    def start(cls, config: Config, spec: ModelSpec, device: torch.device, team: Team) -> Self:
        with team.blaming():
            own = Rank.build(config, spec, device)
        return cls(own, team, config.trainer.pipeline_parallel)

    def accumulate(self, packs: Sequence[Pack]) -> list[Pass]:
        return [Pass(*map(_floats, found)) for found in self._deal("accumulate", packs)]

    def logprobs(self, packs: Sequence[Pack]) -> list[Floats]:
        return [_floats(found) for found in self._deal("logprobs", packs)]

    def step(self, divisor: int, lr: float | None = None) -> float:
        return self._everywhere("step", divisor, lr)[0]

    def weights(self) -> Weights:
        """Must be read to its end."""
        if self._own.learner.is_sharded:
            self.team.tell("lend_weights")
        with self.team.blaming():
            yield from self._own.learner.weights()

    def store(self, plan: Plan, device: torch.device, home: torch.device | None) -> Store:
        """For the sender's snapshots."""
        if not self._own.learner.is_sharded:
            return Shard(plan, device, home)
        self._everywhere("make_shard", plan.to_proto().SerializeToString(), bool(home))
        return Spread(plan, self._own, self.team)

    def capture(self) -> Callable[[Path], list[Written]]:
        """Each rank copies its share of the state. Any thread may then have them written."""
        self._everywhere("capture")
        return lambda folder: self._everywhere("write", str(folder))

    def restore(self, folder: Path) -> None:
        self._everywhere("restore", str(folder))

    def offload(self) -> None:
        """Frees the GPUs. Each rank takes its tensors back when it next needs them."""
        self._everywhere("offload")

    def _everywhere(self, call: str, *arguments: Any) -> list[Any]:
        asked = self.team.ask_all(call, *arguments)
        with self.team.blaming():
            return [getattr(self._own, call)(*arguments), *map(self.team.answer, asked)]

    def _deal(self, call: str, packs: Sequence[Pack]) -> list[Any]:
        lanes = len(set(self._lanes))
        padded = [*packs, *(Pack.blank() for _ in range(-len(packs) % lanes))]
        hands = [padded[lane::lanes] for lane in range(lanes)]
        wired = {lane: [pack.to_wire() for pack in hands[lane]] for lane in set(self._lanes[1:])}
        asked = [self.team.ask(r, call, wired[lane]) for r, lane in enumerate(self._lanes) if r]
        with self.team.blaming():
            answers = [getattr(self._own, call)(hands[0]), *map(self.team.answer, asked)]
        found = {lane: answer for lane, answer in zip(self._lanes, answers, strict=True) if answer}
        return [found[index % lanes][index // lanes] for index in range(len(packs))]


def start_team(config: Config, spec: ModelSpec, device: torch.device) -> Team:
    choose_learner(config, spec, device)  # It may refuse, and no rank need start for that.
    team = Team()
    team.start(
        config.trainer.ranks,
        {"role": "learner", "settings": config.model_dump_json()},
        on_loopback=is_loopback(split_address(config.trainer.listen)[0]),
        given=given_place(config.trainer.ranks),
    )
    return team


def _floats(data: Any) -> Floats:
    return np.frombuffer(data, np.float32)
