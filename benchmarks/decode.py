"""Each engine's decode rate, with logprobs: bare, through the Rollout call, and a refit's stall."""

import argparse
import asyncio
import gc
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import Future
from functools import partial

import numpy as np
import uvloop

from benchmarks import harness, suite, workload
from benchmarks.harness import spread
from paceline.cli.common import become_service
from paceline.config import load_config
from paceline.config.parallel import ParallelConfig
from paceline.models.dims import ModelDims
from paceline.models.hf import named_weights
from paceline.models.spec import ModelSpec
from paceline.net.channels import connect
from paceline.net.server import Server
from paceline.rewards.weighted import WeightedReward
from paceline.torch_utils.devices import default_device
from paceline.types import Version
from paceline.v1 import rollout_pb2, rollout_pb2_grpc
from rollout_svc.api.rollout import RolloutService
from rollout_svc.engines.base import EngineConfig, Request
from rollout_svc.engines.runner import EngineRunner
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.envs.reward_pool import RewardPool

PROMPT, LENGTH, TURNS = (128, 512, 9) if workload.ON_GPU else (8, 8, 1)
RUNNING = workload.PROMPTS * workload.GROUP
RNG = np.random.default_rng(0)


def requests(prompt_length, length, groups=workload.PROMPTS):
    """New prompts each time, so that no turn finds them cached."""
    prompts = RNG.integers(3, workload.MODEL.vocab_size, (groups, prompt_length)).tolist()
    seeds = RNG.integers(0, 1 << 62, (groups, workload.GROUP)).tolist()
    return [Request(*own, SamplingParams(length)) for own in zip(prompts, seeds, strict=True)]


class BareRunner(EngineRunner):
    async def bare(self, prompt_length, length, groups=workload.PROMPTS):
        """Steps the engine and nothing else, on its own thread, whose CUDA stream it expects."""
        done = Future()

        def decode():
            for request in requests(prompt_length, length, groups):
                self._engine.add(request)
            finished = 0
            while finished < groups * workload.GROUP:
                output = self._engine.step()
                output.extend_samples()
                finished += len(output.finish_reasons)
            done.set_result(None)

        self._commands.put(decode)
        await asyncio.to_thread(self._wait_for, done)


async def served(stub, prompt_length, length):
    async def ask(request):
        message = rollout_pb2.RolloutRequest(
            prompt_tokens=np.int32(request.prompt).tobytes(),
            seeds=request.seeds,
            max_new_tokens=length,
            temperature=1,
            row_json='{"prompt": ""}',
            incarnation="run",
        )
        return [response async for response in stub.Rollout(message)]

    await asyncio.gather(*map(ask, requests(prompt_length, length)))


async def rates(options, **ways):
    """Of each way, in turns, so that neither gains from going first."""
    found = {name: [] for name in ways}
    for sizes in (PROMPT, 8), *[(options.prompt_length, LENGTH)] * options.turns:
        for name, work in ways.items():
            began = time.perf_counter()
            await work(*sizes)
            found[name].append(RUNNING * LENGTH / (time.perf_counter() - began))
    return {name: own[1:] for name, own in found.items()}  # The first turn warms up.


async def lone_steps(options, runner):
    """The milliseconds a step of one group. A batch's last, long completions go at this pace."""
    found = await rates(options, lone=partial(runner.bare, groups=1))
    return [1000 * RUNNING / rate for rate in found["lone"]]


async def stalls(runner, weights):
    """For each of nine refits under load, the milliseconds of its pause, and between two tokens."""
    arrivals, pauses, gaps = [], [], []
    for index, request in enumerate(requests(PROMPT, workload.MAX_NEW_TOKENS)):
        runner.submit(request, None, None if index else lambda: arrivals.append(time.monotonic()))
    await asyncio.sleep(1)
    for number in range(1, 10):
        del arrivals[:-1]
        pauses.append(1000 * runner.swap(weights, Version("run", number)))
        await asyncio.sleep(0.2)
        gaps.append(1000 * max(np.diff(arrivals), default=0))
    return {"pause": pauses, "gap": gaps}


def floor(options):
    """In tokens a second: each step reads the weights, and each key and value once."""
    shape, ceilings = ModelDims.of(suite.MODELS[options.model].to_dict()), harness.Ceilings()
    prompt, prompts = options.prompt_length, workload.PROMPTS * options.prompt_length
    cached = (prompts + RUNNING * LENGTH / 2) * shape.kv_values(ParallelConfig())
    operations = workload.operations(RUNNING, prompt + LENGTH / 2, shape)
    step = ceilings.floor(operations, 2 * (workload.multiplied_parameters(shape) + cached))
    prefill = ceilings.floor(workload.operations(prompts, prompt / 2, shape))
    rate = RUNNING / (step + prefill / LENGTH)
    print(f"{harness.hardware()} does {ceilings}, which allows {rate:,.0f} tokens/s")
    return rate


async def measure(options, path, engine):
    length = max(workload.MAX_LENGTH, options.prompt_length + LENGTH)
    settings = f"rollout.engine={engine}", f"rollout.max_running={RUNNING}"
    config = load_config(path, [*settings, f"model.max_length={length}", *options.overrides])
    spec = ModelSpec.load(path.parent / "model", config, default_device())
    model = workload.random_model(suite.MODELS[options.model])
    weights = [(name, tensor.detach().to(spec.dtype)) for name, tensor in named_weights(model)]
    runner = BareRunner(EngineConfig(config.rollout, spec, default_device()))
    runner.started.result()
    gc.freeze()  # As a replica does.
    runner.swap(weights, Version("run", 0))
    reward_pool, server = (
        RewardPool(config, WeightedReward(config).sha256),
        Server("127.0.0.1:0"),
    )
    server.add("RolloutService", RolloutService(runner, spec, config, {"default": reward_pool}))
    await asyncio.gather(reward_pool.start(), server.start())
    stub = rollout_pb2_grpc.RolloutServiceStub(connect(server.address))
    found = await rates(options, bare=runner.bare, served=partial(served, stub))
    found["lone"] = await lone_steps(options, runner)
    found |= await stalls(runner, weights)
    (path.parent / f"decode-{engine}.json").write_text(json.dumps(found))
    runner.close()
    reward_pool.close()
    await server.stop()


def main():
    parser = workload.arguments(__doc__)
    parser.add_argument("--engines", nargs="+", default=["vllm", "transformers", "megatron"])
    parser.add_argument("--model", choices=["1.5b", "7b"], default="1.5b")
    parser.add_argument("--prompt-length", type=int, default=PROMPT)
    parser.add_argument("--turns", type=int, default=TURNS)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", help="a.b=value")
    options = parser.parse_args()
    options.work = work = options.work.absolute() / f"suite-{options.model}"
    if options.inside:
        become_service()
        return uvloop.run(measure(options, work / "config.yaml", options.inside))
    workload.prepare(options, suite.MODELS[options.model])
    first, most = None, floor(options)
    for engine in options.engines:  # Each in a process of its own, as each takes the whole GPU.
        command = [sys.executable, "-m", "benchmarks.decode", *sys.argv[1:], "--inside", engine]
        subprocess.run(command, check=True)
        found = json.loads((work / f"decode-{engine}.json").read_text())
        # Every turn has as many tokens, so this mean is all tokens over all time.
        alone, through = (statistics.harmonic_mean(found[name]) for name in ("bare", "served"))
        first, shares = first or alone, np.divide(found["served"], found["bare"]).tolist()
        print(
            f"{engine}, {RUNNING} running: {most / through:.1f} times the floor, through gRPC\n"
            f"  bare: {alone:,.0f} tokens/s, {alone / first:.0%} of the first engine\n"
            f"    by turn: {spread(found['bare'])}\n"
            f"  through gRPC: {through:,.0f} tokens/s, {through / alone:.1%} of bare\n"
            f"    by turn: {spread(shares, '.1%')}\n"
            f"  a step with one group running: {spread(found['lone'], '.2f')} ms\n"
            f"  a refit's pause: {spread(found['pause'], '.1f')} ms\n"
            f"    between two tokens: {spread(found['gap'])} ms"
        )
    return None


if __name__ == "__main__":
    main()
