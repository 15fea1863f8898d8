"""A refit with 1, 2 and 4 ranks a side: what each rank does, and the rate beside flat broadcasts.

Every rank is a process. A transfer is timed from the snapshot's end until the last byte is staged,
so it holds the handshake. The flat broadcasts move the same bytes between the same processes.
"""

import argparse
import asyncio
import multiprocessing.connection
import os
import statistics
import tempfile
import time
from collections import Counter, deque
from types import SimpleNamespace

import torch
import torch.distributed as dist
import uvloop

from benchmarks import harness
from paceline.config.refit import RefitConfig
from paceline.distributed.rank_info import RankInfo
from paceline.distributed.worker import attach, follow, remote
from paceline.distributed.worker_group import WorkerGroup
from paceline.net.address import free_port
from paceline.net.channels import connect
from paceline.net.server import Server
from paceline.torch_utils.devices import default_device, synchronize
from paceline.v1 import refit_pb2_grpc
from refit import stage
from refit.communicator import Communicator
from refit.delivery import Peer
from refit.plan import Plan
from refit.receiver import Receiver
from refit.sender import Sender
from refit.service import RefitService
from refit.stage_group import StageGroup
from refit.store import LocalSnapshotStore
from refit.transports.base import Source
from trainer_svc.workers.sharded_snapshots import snapshot_store
from trainer_svc.workers.snapshot_worker import SnapshotWorker

HOST, SETTINGS, TENSOR_MIB = "127.0.0.1", RefitConfig(delta="never", stage="always"), 8


class Rank(SnapshotWorker):
    """One rank of either side, which meters its own work."""

    def __init__(self, side, rank, ranks, options):
        self._rank, self._ranks, self._used, device = rank, ranks, Counter(), default_device()
        tensor = torch.randn(TENSOR_MIB << 19, device=device).bfloat16()
        self.weights = [(str(n), tensor) for n in range(options.mib // TENSOR_MIB)]
        self._flat = torch.ones((options.mib << 20) // ranks, dtype=torch.uint8, device=device)
        backend = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        self._pair = backend(dist.FileStore(f"{options.folder}/{ranks}-{rank}", 2), side, 2)
        self.update = self._metered("gather", lambda weights: deque(weights, 0))
        attach(stage.Stage(device, self.update))
        LocalSnapshotStore.fill = self._metered("snapshot", LocalSnapshotStore.fill)
        stage.bucket_sums = self._metered("checksum", stage.bucket_sums)
        finish = Communicator._finish

        def counted(communicator, work, bucket):
            self._used["bytes"] += len(bucket)
            return finish(communicator, work, bucket)

        Communicator._finish = counted

    @property
    def learner(self):
        return SimpleNamespace(weights=lambda: self.weights)

    def _metered(self, name, function):
        def metered(*arguments):
            self._used[f"{name} began"], before = time.monotonic(), time.process_time()
            result = function(*arguments)
            self._used[name] += time.process_time() - before
            return result

        return metered

    @remote
    def broadcast(self):
        self._pair.broadcast(self._flat, 0).wait()
        synchronize(self._flat.device)

    @remote
    def start_meter(self):
        self._used = Counter(bytes=0, transfer=-time.process_time())

    @remote
    def read_meter(self):
        apart = sum(self._used[name] for name in ("snapshot", "checksum", "gather"))
        return {**self._used, "transfer": self._used["transfer"] + time.process_time() - apart}


async def replica(own, workers, pipe):
    def swap(weights, version, fetch=lambda: None):
        fetch()
        weights.load(own.update) if isinstance(weights, StageGroup) else own.update(weights)
        return 0.0

    shapes, device = {name: tuple(t.shape) for name, t in own.weights}, default_device()
    service, server = (
        RefitService(Receiver(shapes, swap, device, workers), device),
        Server(f"{HOST}:0"),
    )
    service.follow(Source("benchmark", HOST, SETTINGS))
    server.add("RefitService", service)
    await server.start()
    pipe.send(server.address)
    while True:
        pipe.send(workers.call_all(own, getattr(Rank, await asyncio.to_thread(pipe.recv))))


async def trainer(own, workers, pipe, options):
    def on_both_sides(method):
        pipe.send(method.__name__)
        return workers.call_all(own, method), pipe.recv()

    device, plan = default_device(), Plan.of(own.weights, options.bucket_mib << 20, workers.size)
    sender = Sender(
        "benchmark", plan, device, SETTINGS, snapshot_store(plan, device, None, own, workers)
    )
    stub, commits = refit_pb2_grpc.RefitServiceStub(connect(pipe.recv())), asyncio.Queue()
    route = "nccl" if device.type == "cuda" else "gloo"
    sender.add(Peer("replica", stub, route, HOST, lambda *_: commits.put_nowait(None), print))
    rows = []
    for version in range(3 + options.repeats):  # Taking turns, so that drift hits both alike.
        on_both_sides(Rank.start_meter)
        began = time.monotonic()
        on_both_sides(Rank.broadcast)
        row = {"flat, s": time.monotonic() - began}
        row["flat, CPU-s a sender"] = max(m["transfer"] for m in on_both_sides(Rank.read_meter)[0])
        on_both_sides(Rank.start_meter)
        await sender.publish(version, own.learner.weights)
        began = time.monotonic()
        await commits.get()
        committed, (senders, receivers) = time.monotonic(), on_both_sides(Rank.read_meter)
        row["transfer, s"] = max(meter["checksum began"] for meter in receivers) - began
        row["% of flat"] = 100 * row["flat, s"] / row["transfer, s"]
        row["until the commit, s"] = committed - began
        for side, meters, phases in (
            ("sender", senders, ["snapshot", "transfer"]),
            ("receiver", receivers, ["transfer", "checksum", "gather"]),
        ):
            row[f"MiB a {side}"] = max(meter["bytes"] for meter in meters) / 2**20
            row |= {f"{p}, CPU-s a {side}": max(meter[p] for meter in meters) for p in phases}
        rows.append(row)
    return {name: statistics.median(row[name] for row in rows[3:]) for name in rows[0]}


def run(side, info, pipe, results, options):
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if info.rank:
        follow(info, lambda _: Rank(side, info.rank, info.world_size, options))
    workers = WorkerGroup()
    workers.start(info.world_size, {}, on_loopback=True, shares_gpus=True, given=info)
    own = Rank(side, 0, info.world_size, options)
    results.send(
        uvloop.run(replica(own, workers, pipe) if side else trainer(own, workers, pipe, options))
    )


def measure(ranks, options):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trainer_svc.workers.sharded_snapshots"])
    (answer, results), ports = context.Pipe(), [free_port(HOST) for _ in range(2)]
    processes = [
        context.Process(
            target=run,
            args=(side, RankInfo(r, ranks, r, HOST, ports[side]), pipe, results, options),
        )
        for side, pipe in enumerate(context.Pipe())
        for r in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        if answer not in multiprocessing.connection.wait(
            [answer, *(p.sentinel for p in processes)], 600
        ):
            raise SystemExit("a rank failed or hung")
        return answer.recv()
    finally:
        for process in processes:
            process.kill()


def main():
    on_gpu, parser = torch.cuda.is_available(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--mib", type=int, default=4096 if on_gpu else 1024)
    parser.add_argument("--bucket-mib", type=int, default=SETTINGS.bucket_mib if on_gpu else 16)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as options.folder:
        columns = [measure(ranks, options) for ranks in options.ranks]
    print(f"{options.mib} MiB on {harness.hardware()}: medians, of the busiest rank")
    print(f"{'ranks a side':<28}" + "".join(f"{ranks:>10}" for ranks in options.ranks))
    for name in columns[0]:
        print(f"{name:<28}" + "".join(f"{column[name]:>10.3f}" for column in columns))


if __name__ == "__main__":
    main()
