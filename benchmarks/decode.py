"""Each engine's decode rate, with logprobs: bare, through the Rollout call, and a refit's stall."""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time

import numpy as np
import uvloop

from benchmarks import harness, workload
from paceline import wire
from paceline.config import load_config
from paceline.devices import default_device
from paceline.models.hf import named_weights
from paceline.models.spec import ModelSpec
from paceline.rewards.weighted import WeightedReward
from paceline.types import Version
from paceline.v1 import rollout_pb2, rollout_pb2_grpc
from rollout_svc.engines import Request, Setup
from rollout_svc.runner import Runner
from rollout_svc.scoring import Scorer
from rollout_svc.service import RolloutService

PROMPT, LENGTH, TURNS = (128, 512, 3) if workload.ON_GPU else (8, 8, 1)
RUNNING = workload.PROMPTS * workload.GROUP
RNG = np.random.default_rng(0)


def requests():
    """New prompts each time, so that no turn finds them cached."""
    prompts = RNG.integers(3, workload.MODEL.vocab_size, (workload.PROMPTS, PROMPT)).tolist()
    seeds = RNG.integers(0, 1 << 62, (workload.PROMPTS, workload.GROUP)).tolist()
    return [Request(*own, LENGTH, 1.0, frozenset()) for own in zip(prompts, seeds, strict=True)]


async def bare(engine):
    for request in requests():
        engine.add(request)
    finished = 0
    while finished < RUNNING:
        finished += len(engine.step())


async def served(stub):
    async def ask(request):
        message = rollout_pb2.RolloutRequest(
            prompt_tokens=np.int32(request.prompt).tobytes(),
            seeds=request.seeds,
            max_new_tokens=LENGTH,
            temperature=1,
            row_json='{"prompt": ""}',
            incarnation="run",
        )
        return [response async for response in stub.Rollout(message)]

    await asyncio.gather(*map(ask, requests()))


async def rates(work, argument):
    seconds = []
    for _ in range(1 + TURNS):
        began = time.perf_counter()
        await work(argument)
        seconds.append(time.perf_counter() - began)
    return [RUNNING * LENGTH / one for one in seconds[1:]]


async def measure(path, engine):
    config = load_config(path, [f"rollout.engine={engine}", f"rollout.max_running={RUNNING}"])
    spec = ModelSpec.load(path.parent / "model", config, default_device())
    runner = Runner(Setup(config.rollout, spec, default_device()))
    runner.started.result()
    weights = [(n, t.detach().to(spec.dtype)) for n, t in named_weights(workload.random_model())]
    runner.swap(weights, Version("run", 0))
    scorer, server = (
        Scorer(config, WeightedReward(config.reward).sha256),
        wire.Server("127.0.0.1:0"),
    )
    server.add("RolloutService", RolloutService(runner, spec, scorer))
    await asyncio.gather(scorer.start(), server.start())
    stub = rollout_pb2_grpc.RolloutServiceStub(wire.connect(server.address))
    found = {
        "bare": await rates(bare, runner.started.result()),
        "served": await rates(served, stub),
    }
    for request in requests():
        runner.submit(request, None)
    found["stall"] = []
    for number in range(1, 10):
        await asyncio.sleep(0.1)
        found["stall"].append(1000 * runner.swap(weights, Version("run", number)))
    (path.parent / f"decode-{engine}.json").write_text(json.dumps(found))
    scorer.close()
    await server.stop()


def spread(values):
    return f"{statistics.median(values):,.0f} ({min(values):,.0f}-{max(values):,.0f})"


def main():
    parser = workload.arguments(__doc__)
    parser.add_argument("--engines", nargs="+", default=["vllm", "megatron"])
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return uvloop.run(measure(options.work.absolute() / "config.yaml", options.inside))
    work, first = workload.prepare(options).parent, None
    for engine in options.engines:  # Each in a process of its own, as each takes the whole GPU.
        command = [sys.executable, "-m", "benchmarks.decode", *sys.argv[1:], "--inside", engine]
        subprocess.run(command, check=True)
        found = json.loads((work / f"decode-{engine}.json").read_text())
        alone, through = (statistics.median(found[name]) for name in ("bare", "served"))
        first = first or alone
        print(
            f"{engine} on {harness.hardware()}, {RUNNING} running\n"
            f"  bare: {spread(found['bare'])} tokens/s, {alone / first:.0%} of the first engine\n"
            f"  through gRPC: {spread(found['served'])} tokens/s, {through / alone:.0%} of bare\n"
            f"  stall for a refit: {spread(found['stall'])} ms"
        )
    return None


if __name__ == "__main__":
    main()
