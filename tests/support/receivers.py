"""A real sender and real receivers over loopback gRPC, with a dictionary for a model."""

import asyncio
import os
import signal
import sys
import threading
from pathlib import Path

import torch

from paceline.config.refit import RefitConfig
from paceline.distributed.nccl import prepare_nccl
from paceline.models.saving import host_copy
from paceline.net.channels import connect
from paceline.net.server import Server
from paceline.torch_utils.devices import default_device
from paceline.v1 import refit_pb2_grpc
from refit.delivery import Peer
from refit.plan import Plan
from refit.receiver import Receiver
from refit.sender import Sender
from refit.service import RefitService
from refit.store import LocalSnapshotStore
from refit.transports.base import Source

CPU = torch.device("cpu")


def awkward_weights(seed, device=CPU):
    """Odd dtypes and shapes, and sizes on both sides of a 1,024-byte bucket."""
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    def raw(size):
        return torch.randint(256, [size], dtype=torch.uint8, generator=generator)

    weights = {
        "fp16": random(3).half(),
        "fp32": random(2),
        "uint8": raw(1),
        "int64": torch.tensor([2**62 + seed]),
        "scalar": random(),
        "empty": random(0, 4),
        "transposed": random(3, 5).T,
        "router": torch.tensor([1.001]),
        "nan": torch.tensor([float("nan"), -0.0]),
        **{f"bytes{size}": raw(size) for size in (1023, 1024, 1025, 5000)},
        "bf16": torch.randn(8000, generator=torch.Generator().manual_seed(0)).bfloat16(),
    }
    return {name: tensor.to(device) for name, tensor in weights.items()}


def nudged(weights, seed):
    """As after an optimizer step: one bf16 weight in a hundred has changed."""
    changed = weights["bf16"].clone()
    changed[seed % 100 :: 100] += 1
    return weights | {"bf16": changed}


def assert_identical(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        bits = [t.cpu().flatten().contiguous().view(torch.uint8) for t in (found[name], tensor)]
        assert torch.equal(*bits), name


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


class Sink:
    """A receiver. `meddle` sees every payload's buckets, to inject faults."""

    def __init__(self, device=CPU, shapes=None, workers=None, **settings):
        self.weights, self.versions, self.routes, self.sizes = None, [], [], []
        self.meddle = lambda buckets: buckets
        shapes = shapes or {name: tuple(t.shape) for name, t in awkward_weights(0).items()}
        self.service = RefitService(Receiver(shapes, self.swap, device, workers), device)
        self.service.follow(Source("run", "127.0.0.1", RefitConfig(**settings)))
        real_open = self.service._open

        def open_transfer(start, context):
            transfer = real_open(start, context)
            self.routes.append(start.WhichOneof("route"))

            def buckets(share, parts, *rest):
                self.sizes.append(sum(parts))
                return self.meddle(type(transfer).buckets(transfer, share, parts, *rest))

            transfer.buckets = buckets
            return transfer

        self.service._open = open_transfer

    def swap(self, weights, version):
        kept = dict(weights)  # Like a loader that reads nothing until it has seen every tensor.
        self.weights = host_copy(kept.items())
        self.versions.append(version.number)
        return 0.001

    async def start(self):
        self.server = Server("127.0.0.1:0")
        self.server.add("RefitService", self.service)
        await self.server.start()
        return self

    async def stop(self):
        self.service.follow(None)
        await self.server.stop()


class Rig:
    def __init__(
        self,
        device=CPU,
        home=None,
        incarnation="run",
        weights=None,
        shares=1,
        store=None,
        frozen=None,
        **settings,
    ):
        self.is_busy = False
        self.weights, self.version, self.gave_up = weights or awkward_weights(0, device), -1, {}
        self.plan = Plan.of(self.weights.items(), 1024, shares)
        self.sender = Sender(
            incarnation,
            self.plan,
            device,
            RefitConfig(**settings),
            store(self.plan) if store else LocalSnapshotStore(self.plan, device, home),
            frozen=frozen,
            is_busy=lambda: self.is_busy,
        )
        self.peers, self.sinks = {}, []

    def connect(self, name, address, route):
        stub = refit_pb2_grpc.RefitServiceStub(connect(address))
        peer = Peer(
            name,
            stub,
            route,
            "127.0.0.1",
            lambda *_: None,
            lambda why: self.gave_up.update({name: why}),
        )
        self.peers[name] = peer
        self.sender.add(peer)

    async def add(self, name, route="gloo", **options):
        self.sinks.append(await Sink(**options).start())
        self.connect(name, self.sinks[-1].server.address, route)
        return self.sinks[-1]

    async def publish(self, weights=None):
        self.version += 1
        self.weights = weights or awkward_weights(self.version, self.weights["bf16"].device)
        return await self.sender.publish(self.version, self.weights.items)

    async def reach(self, *names):
        await until(lambda: all(self.peers[n].version == self.version for n in names or self.peers))

    async def refit(self, weights=None):
        report = await self.publish(weights)
        await self.reach()
        return report

    async def close(self):
        self.sender.close()
        await asyncio.gather(*(sink.stop() for sink in self.sinks))


def at_bucket(index, act, times=1):
    """Meddling that passes bucket `index` through `act`, in that many transfers."""
    left = iter(range(times))

    def meddle(buckets):
        is_on = next(left, None) is not None
        for number, bucket in enumerate(buckets):
            yield act(bucket) if is_on and number == index else bucket

    return meddle


class Gate:
    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, passing):
        self.reached.set()
        self.opened.wait(45)
        return passing


async def serve_as_a_process(folder, stage, fate=""):
    """Saves each version into `folder`. NCCL and CUDA IPC need the two sides in two processes."""
    prepare_nccl(on_loopback=True, host_id=str(os.getpid()))

    class Saving(Sink):
        def swap(self, weights, version):
            pause = super().swap(weights, version)
            torch.save((self.weights, self.routes[-1]), folder / f"{version.number}.pt")
            if fate == f"die in version {version.number + 1}":
                self.meddle = die_after_one
            return pause

    def die_after_one(buckets):
        yield next(buckets)
        signal.raise_signal(signal.SIGKILL)

    sink = await Saving(default_device(), stage=stage).start()
    print("address", sink.server.address, flush=True)
    await asyncio.sleep(400)


if __name__ == "__main__":
    asyncio.run(serve_as_a_process(Path(sys.argv[1]), *sys.argv[2:]))
