"""A sender and receivers of several real processes each, with a dictionary for a model."""

import asyncio
import os
import re
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

from paceline.distributed.rank_info import RankInfo
from paceline.distributed.worker import attach, follow, remote
from paceline.distributed.worker_group import WorkerGroup
from paceline.models.saving import host_copy
from paceline.net.address import free_port
from paceline.processes import die_with_parent
from paceline.torch_utils.devices import default_device
from refit.stage import Stage
from refit.stage_group import StageGroup
from tests.support import trapped
from tests.support.receivers import Rig, Sink, assert_identical, awkward_weights, nudged
from trainer_svc.workers.sharded_snapshots import snapshot_store
from trainer_svc.workers.snapshot_worker import SnapshotWorker


def weights_of(seed, nudges=0):
    weights = awkward_weights(seed, default_device())
    weights["bf16"] = weights["bf16"].repeat(3)
    for nudge in range(nudges):
        weights = nudged(weights, nudge)
    return weights


def start_ranks(project, role, ranks, *arguments, first=0):
    port = free_port("127.0.0.1")
    commands = [(role, rank, ranks, port, *arguments) for rank in range(first, ranks)]
    return [project.start(*command, module=__name__) for command in commands], port


def lead(ranks, port):
    workers, given = WorkerGroup(), RankInfo(0, ranks, 0, "127.0.0.1", port)
    workers.start(ranks, {}, on_loopback=True, shares_gpus=True, given=given)
    return workers


class Trainer(SnapshotWorker):
    def __init__(self, rank, ranks):
        self._rank, self._ranks = rank, ranks

    @property
    def learner(self):
        return SimpleNamespace(weights=self.weights.items)

    @remote
    def set(self, seed, nudges):
        self.weights = weights_of(seed, nudges)

    @remote
    def train(self):
        """Holds collectives, and the device-wide waits that could entangle them with a refit's."""
        for _ in range(20):
            total = torch.ones(1 << 10, device=default_device())
            dist.all_reduce(total) if self._ranks > 1 else None
            torch.cuda.empty_cache()
            assert total[0] == self._ranks


class SplitRig(Rig):
    """Is rank 0 of the trainer, so it needs a process of its own."""

    def __init__(self, project, ranks, shares, transport, home=None):
        self.project, self.shares, self.transport, self.replicas = project, shares, transport, {}
        self.ranks, port = start_ranks(project, "trainer", ranks, first=1)
        self.workers, self.own = lead(ranks, port), Trainer(0, ranks)
        device = default_device()
        super().__init__(
            device,
            weights=weights_of(0),
            shares=shares,
            store=lambda plan: snapshot_store(plan, device, home, self.own, self.workers),
            transport=transport,
        )

    async def add(self, name, route=None, stage="auto"):
        self.replicas[name], _ = start_ranks(self.project, name, self.shares, stage)
        leader = self.replicas[name][0]
        await asyncio.to_thread(leader.wait_for, "address")
        self.connect(name, re.search(r"address (\S+)", leader.output)[1], route or self.transport)

    async def publish(self, seed, nudges=0):
        """Returns after some training, during which the version is under way."""
        self.workers.call_all(self.own, Trainer.set, seed, nudges)
        report = await super().publish(self.own.weights)
        await asyncio.to_thread(self.workers.call_all, self.own, Trainer.train)
        return report

    async def check(self, *names):
        """Waits until they have the newest version on every rank. Returns what each rank staged."""
        await self.reach(*names)
        staged = {}
        for name in names:
            saved = [torch.load(f"{name}-{rank}.pt") for rank in range(self.shares)]
            for weights, _ in saved:
                assert_identical(weights, self.weights)
            staged[name] = [size for _, size in saved]
        return staged

    def routes(self, name):
        return re.findall(r"route (\w+)", self.replicas[name][0].output)


def saver(name, rank):
    """Returns an engine's update, which saves the weights and the bytes staged since the last."""
    sizes = []

    def update(weights):
        torch.save((host_copy(weights), sum(sizes)), f"{name}-{rank}.pt")
        sizes.clear()

    trapped.wrap(Stage, "write", lambda stage, data: sizes.append(len(data)) or (stage, data))
    return update


async def serve(name, ranks, port, stage):
    workers, update = lead(ranks, port), saver(name, 0)
    workers.failed.add_done_callback(lambda _: os._exit(1))

    class Saving(Sink):
        def swap(self, weights, version, fetch=None):
            fetch and fetch()
            weights.load(update) if isinstance(weights, StageGroup) else update(weights)
            print("route", self.routes[-1] + ("_paused" if fetch else ""), flush=True)
            return 0.0

    shapes = {name: tuple(tensor.shape) for name, tensor in weights_of(0).items()}
    sink = await Saving(default_device(), shapes, workers, stage=stage).start()
    print("address", sink.server.address, flush=True)
    await asyncio.sleep(400)


def main(role, rank, ranks, port, stage=""):
    die_with_parent()
    trapped.install()
    own = RankInfo(int(rank), int(ranks), int(rank), "127.0.0.1", int(port))
    if role == "trainer":
        follow(own, lambda _: Trainer(own.rank, own.world_size))
    if own.rank:
        follow(own, lambda _: attach(Stage(default_device(), saver(role, own.rank))))
    asyncio.run(serve(role, own.world_size, own.port, stage))


if __name__ == "__main__":
    main(*sys.argv[1:])
