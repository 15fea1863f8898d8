"""The workload's weights from one process to another: the packed refit beside other broadcasts.

Each is timed from the sender's first act to the receiver's word that it has all the bytes.
The refit's time also holds its snapshot, both checksums and its gRPC handshake.
"""

import argparse
import asyncio
import functools
import multiprocessing
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import uvloop

from benchmarks import harness, workload
from paceline.config.refit import RefitConfig
from paceline.distributed.nccl import prepare_nccl
from paceline.models.hf import named_weights
from paceline.net.address import free_port
from paceline.net.channels import connect
from paceline.net.server import Server
from paceline.torch_utils.devices import default_device, synchronize
from paceline.v1 import refit_pb2_grpc
from refit.delivery import Peer
from refit.plan import Plan
from refit.receiver import Receiver
from refit.sender import Sender
from refit.service import RefitService
from refit.transports.base import Source

DEVICE = default_device()
SETTINGS = RefitConfig(delta="never")


def baselines(rank, weights, rendezvous):
    """By name, functions that both ranks call at once."""
    store, port = dist.FileStore(rendezvous[0], 2), rendezvous[1]
    backend = dist.ProcessGroupNCCL if workload.ON_GPU else dist.ProcessGroupGloo
    group = backend(store, rank, 2)
    flat = torch.cat([tensor.flatten() for _, tensor in weights])

    def broadcast(tensors):
        for work in [group.broadcast(tensor, 0) for tensor in tensors]:
            work.wait()

    ways = {
        "one flat broadcast": lambda: broadcast([flat]),
        "a broadcast a tensor": lambda: broadcast([tensor for _, tensor in weights]),
    }
    if not workload.ON_GPU:
        return ways
    from vllm.distributed.weight_transfer import nccl_common, packed_tensor

    theirs = nccl_common.stateless_init_process_group("127.0.0.1", port, rank, 2, DEVICE)
    shapes = [(name, (list(tensor.shape), tensor.dtype)) for name, tensor in weights]

    def vllm_packed():
        if rank == 0:
            packed_tensor.packed_nccl_broadcast_producer(iter(weights), theirs, 0, lambda x: x[1])
        else:
            packed_tensor.packed_nccl_broadcast_consumer(iter(shapes), theirs, 0, lambda _: None)
        torch.cuda.synchronize()

    return ways | {"vLLM's packed transfer": vllm_packed}


def start(rank, rendezvous):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    prepare_nccl(on_loopback=True, host_id=f"rank-{rank}")
    weights = [(name, t.detach()) for name, t in named_weights(workload.random_model())]
    return weights, baselines(rank, weights, rendezvous)


async def receive(pipe, rendezvous):
    weights, ways = start(1, rendezvous)
    shapes = {name: tuple(tensor.shape) for name, tensor in weights}
    service = RefitService(Receiver(shapes, lambda *_: 0.0, DEVICE), DEVICE)
    service.follow(Source("benchmark", "127.0.0.1", SETTINGS))
    server = Server("127.0.0.1:0")
    server.add("RefitService", service)
    await server.start()
    pipe.send(server.address)
    while name := await asyncio.to_thread(pipe.recv):
        ways[name]()
        synchronize(DEVICE)
        pipe.send("done")


def receiver_process(pipe, rendezvous):
    uvloop.run(receive(pipe, rendezvous))


async def send(pipe, rendezvous, options):
    weights, ways = start(0, rendezvous)
    stub = refit_pb2_grpc.RefitServiceStub(connect(pipe.recv()))
    plan = Plan.of(weights, options.bucket_mib << 20)
    before = torch.cuda.memory_allocated() if workload.ON_GPU else 0
    sender, versions = Sender("benchmark", plan, DEVICE, SETTINGS), iter(range(10_000))
    route, joined = "nccl" if workload.ON_GPU else "gloo", asyncio.Event()
    sender.add(Peer("receiver", stub, route, "127.0.0.1", lambda *_: joined.set(), print))

    async def refit():
        await (await sender.publish(next(versions), lambda: weights)).settled.wait()

    async def baseline(name):
        pipe.send(name)
        ways[name]()
        synchronize(DEVICE)
        pipe.recv()

    began = time.monotonic()
    await refit()
    await joined.wait()
    print(f"{'catching up over gRPC':<24} {time.monotonic() - began:.3f} s, once")
    for _ in range(3):
        await refit()
    if workload.ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        await refit()
        extra = torch.cuda.max_memory_allocated() - before - 2 * plan.size
        print(
            f"the sender's peak, apart from two snapshots: {extra / plan.bucket_size:.2f} buckets"
        )

    contenders = {name: functools.partial(baseline, name) for name in ways} | {
        "Paceline's refit": refit
    }
    times = {name: [] for name in contenders}
    for _ in range(1 + options.repeats):  # Taking turns, so that drift hits all alike.
        for name, transfer in contenders.items():
            began = time.monotonic()
            await transfer()
            times[name].append(time.monotonic() - began)
    flat = statistics.median(times["one flat broadcast"][1:])
    print(f"{plan.size / 1e9:.2f} GB on {harness.hardware()}, buckets of {options.bucket_mib} MiB")
    for name, (_, *seconds) in times.items():
        share = flat / statistics.median(seconds)
        print(f"{name:<24} {harness.spread(seconds, '.3f')} s, {share:.0%} of flat")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bucket-mib", type=int, default=SETTINGS.bucket_mib)
    parser.add_argument("--repeats", type=int, default=7)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    rendezvous = os.path.join(tempfile.mkdtemp(), "store"), free_port("127.0.0.1")
    ours, theirs = context.Pipe()
    receiver = context.Process(target=receiver_process, args=(theirs, rendezvous))
    receiver.start()
    try:
        uvloop.run(asyncio.wait_for(send(ours, rendezvous, options), 300))
    finally:
        receiver.kill()
    print(end="", flush=True)
    os._exit(0)  # The groups would wait for their dead peer.


if __name__ == "__main__":
    main()
