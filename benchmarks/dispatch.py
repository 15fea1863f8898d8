"""The trainer's own work for one prompt, from 8 to 512 replicas. Needs no GPU.

Scheduler, ledger, fleet, sampler and timeline are real. A replica is a stub that answers at once,
so gRPC and the refit are left out: `fleet` measures those, for as many as a machine holds.
"""

import argparse
import asyncio
import time

import numpy as np
import torch
import uvloop

from benchmarks.quickstart import CONFIG
from paceline.config import load_config
from paceline.data import Rows
from paceline.lag_scheduler import LagScheduler
from paceline.models.hub import model_folder
from paceline.models.spec import ModelSpec
from paceline.types import Completion
from paceline.v1 import rollout_pb2 as pb
from trainer_svc.fleet.fleet import Fleet, ReplicaHandle
from trainer_svc.metrics.timeline import Timeline
from trainer_svc.rollouts.buffer import RolloutBuffer
from trainer_svc.rollouts.client import RolloutClient
from trainer_svc.rollouts.mix import Mix
from trainer_svc.rollouts.prompts import Prompts

PROMPTS, GROUP, LENGTH, CAPACITY, LEAD = 1024, 8, 256, 128, 2
TEN_TOKENS = "A shop sells nine ripe pears every single morning. "


class Stub:
    """A replica's stub, and its call."""

    def __init__(self, version):
        tokens, logprobs = np.zeros(LENGTH, np.int32), np.zeros(LENGTH, np.float32)
        one = Completion(tokens, logprobs, tokens + version, "", 0.0, "length").to_proto()
        self._answer = pb.RolloutResponse(group=pb.Group(completions=[one] * GROUP))

    def Rollout(self, request, **_):
        return self

    async def read(self):
        await asyncio.sleep(0)
        return self._answer

    def cancel(self):
        pass


def build(config, spec, fleet, tokens, lead, steps):
    client = RolloutClient(config, spec, fleet, "run", Timeline(), lambda: steps)
    prompts = Prompts(
        Rows("", [{"prompt": TEN_TOKENS * (tokens // 10)}] * PROMPTS), spec, config.data
    )
    scheduler = LagScheduler(batch=PROMPTS, max_lag=lead, lead=lead, steps=steps)
    mix = Mix.of(config, {"default": PROMPTS}, {"default": 0})
    return RolloutBuffer(scheduler, mix, {"default": prompts}, client)


async def admit(rollouts):
    """Until all prompts wait for a replica. Returns the event loop's longest turn."""
    marks = [time.thread_time()]
    rollouts.admit()
    while True:
        is_last = not rollouts.scheduler.has_room
        await asyncio.sleep(0)
        marks.append(time.thread_time())
        if is_last:
            return np.diff(marks).max()


async def measure_admission(config, spec):
    rollouts = build(config, spec, Fleet(), 1000, LEAD, 1 + LEAD)
    stall = await admit(rollouts)
    rollouts.close()
    print(f"Admitting {(1 + LEAD) * PROMPTS} long prompts: the longest turn is {stall:.2f} CPU-s")


async def measure(config, spec, size, steps):
    fleet = Fleet()
    for index in range(size):
        fleet.add(ReplicaHandle(str(index), "", None, None, capacity=CAPACITY))
    rollouts = build(config, spec, fleet, 100, 0, steps)
    began, choosing = time.thread_time(), 0.0
    for version in range(steps):
        await admit(rollouts)  # As in a run, the prompts wait for the refit.
        stub, before = Stub(version), time.thread_time()
        for replica in fleet.replicas.values():
            replica.stub = stub
            fleet.committed(replica, version, "")
        choosing += time.thread_time() - before
        rollouts.advance([group async for group in rollouts.next_batch()])
    cost, part = (1000 * cpu / (steps * PROMPTS) for cpu in (time.thread_time() - began, choosing))
    print(f"{size:>4} replicas: {cost:.2f} CPU-ms a group, {part:.2f} of it to choose a replica")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="*", default=[8, 64, 512])
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    overrides = f"grpo.group_size={GROUP}", f"sampling.max_new_tokens={LENGTH}"
    config = load_config(CONFIG, overrides)
    spec = ModelSpec.load(model_folder(config.model), config, torch.device("cpu"))
    uvloop.run(measure_admission(config, spec))
    for size in options.replicas:
        uvloop.run(measure(config, spec, size, options.steps))


if __name__ == "__main__":
    main()
