"""Lets replicas into the fleet and the refit, and takes them out again."""

import asyncio
import contextlib
import itertools
import logging
from typing import Any

from grpc.aio import Channel, ServicerContext

from paceline.config import Config
from paceline.errors import PacelineError, RefusedError, describe
from paceline.net import rpc
from paceline.net.address import local_host_towards
from paceline.net.channels import connect
from paceline.net.server import MAX_GROUPS
from paceline.v1 import generate_pb2_grpc, refit_pb2_grpc, rollout_pb2_grpc
from paceline.v1 import trainer_pb2 as pb
from refit.delivery import Peer
from refit.sender import Sender
from trainer_svc.fleet.fleet import Fleet, ReplicaHandle

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 60


class Membership:
    """Runs each replica's Join call: its admission, heartbeats, refits and departure."""

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        welcome: pb.RegisterResponse,
        digests: dict[str, str],
        trainer_gpus: set[str],
        sender: asyncio.Future[Sender],
        stop: asyncio.Event,
    ) -> None:
        """Replicas may join while the learner loads, before `sender` is ready."""
        self._config, self._fleet, self._sender = config, fleet, sender
        self._welcome, self._digests, self._trainer_gpus = welcome, digests, trainer_gpus
        self._stop, self._dismissed = stop, False

    def register(self, gpu: str) -> pb.RegisterResponse:
        """Returns what a replica on `gpu` needs to build its engine."""
        of_replicas = {one.uuid for r in self._fleet.replicas.values() for one in r.devices}
        is_shared = bool(gpu) and gpu in self._trainer_gpus | of_replicas
        response = pb.RegisterResponse(gpu_is_shared=is_shared)
        response.MergeFrom(self._welcome)
        return response

    async def serve(self, hello: pb.Hello, context: ServicerContext) -> None:
        """Returns when the replica has left, or raises the reason for its eviction."""
        self._check(hello)
        async with connect(hello.address) as channel:
            replica = self._replica(hello, channel)
            self._fleet.add(replica)
            if self._trainer_gpus and not hello.gpu:
                log.warning("%s has found no GPU, so it samples on its CPU", replica.name)
            refits = asyncio.create_task(self._keep_refitted(replica, hello, channel))
            tasks = refits, asyncio.create_task(self._exchange_heartbeats(replica, context))
            cause = "its connection closed"
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
                cause = ""
            except Exception as error:
                cause = describe(error)
                raise
            finally:
                for task in tasks:
                    task.cancel()
                self._fleet.remove(replica)
                # A replica that is told to leave may hang up before this call has ended.
                if cause and not (self._may_leave(replica) or self._stop.is_set()):
                    log.warning("Lost %s: %s. Its prompts go elsewhere", replica.name, cause)
                else:
                    log.info("%s has left", replica.name)

    async def dismiss(self) -> None:
        """Tells every replica that the run is over."""
        self._dismissed = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.rollout.lease):
                await self._fleet.wait_until(lambda: not self._fleet.replicas)

    async def remind_while_empty(self, address: str) -> None:
        """Logs a reminder each minute while the fleet is empty."""
        empty_seconds, has_had_one = 0, False
        while True:
            empty_seconds = 0 if self._fleet.workers else empty_seconds + 1
            has_had_one |= not empty_seconds
            if empty_seconds % _REMINDER_SECONDS == 1 and not self._dismissed:
                level = logging.WARNING if has_had_one or empty_seconds > 5 * 60 else logging.INFO
                log.log(level, "Waiting for a replica: paceline rollout --trainer %s", address)
            await asyncio.sleep(1)

    def _check(self, hello: pb.Hello) -> None:
        for part, digest in self._digests.items():
            if hello.digests.get(part) != digest:
                log.warning("Refused %s: it has another %s than this run", hello.name, part)
                raise RefusedError(f"it was built for another {part} than this run's")
        if self._config.run.deterministic and hello.max_running and self._fleet.workers:
            raise PacelineError("a deterministic run takes one replica at a time")

    def _replica(self, hello: pb.Hello, channel: Channel) -> ReplicaHandle:
        names = itertools.chain([hello.name], (f"{hello.name}+{n}" for n in itertools.count(1)))
        name = next(name for name in names if name not in self._fleet.replicas)
        # Twice what runs at once: most completions of a group end long before its last.
        capacity = max(2, 2 * hello.max_running // self._config.grpo.group_size)
        capacity = min(capacity, MAX_GROUPS // 2)  # Cancelled calls take a moment to end.
        capacity = 1 if self._config.run.deterministic else capacity
        capacity = capacity if hello.max_running else 0
        # The generated constructors are typed as blocking stubs, whatever their channel.
        stub: Any = rollout_pb2_grpc.RolloutServiceStub(channel)
        generate_stub: Any = generate_pb2_grpc.GenerateServiceStub(channel)
        return ReplicaHandle(
            name, hello.address, stub, generate_stub, capacity=capacity, devices=hello.devices
        )

    def _may_leave(self, replica: ReplicaHandle) -> bool:
        return self._dismissed or (replica.draining and not replica.load)

    async def _exchange_heartbeats(self, replica: ReplicaHandle, context: ServicerContext) -> None:
        while not self._may_leave(replica):
            await context.write(pb.JoinResponse())
            async with rpc.deadline(self._config.rollout.lease, "heartbeat"):
                heartbeat = (await rpc.read(context)).heartbeat
            replica.draining |= heartbeat.draining
        await context.write(pb.JoinResponse(leave=True))

    async def _keep_refitted(
        self, replica: ReplicaHandle, hello: pb.Hello, channel: Channel
    ) -> None:
        """Keeps the replica on the newest version. Raises once it cannot be refitted."""
        sender, gave_up = await asyncio.shield(self._sender), asyncio.Future[str]()
        wanted = hello.transport or self._config.refit.transport
        try:
            route = sender.choose_transport(wanted, hello.gpu)
        except PacelineError as error:
            raise RefusedError(str(error)) from None
        peer = Peer(
            replica.name,
            refit_pb2_grpc.RefitServiceStub(channel),
            route,
            await asyncio.to_thread(local_host_towards, hello.address),
            on_commit=lambda version, checksum: self._fleet.committed(replica, version, checksum),
            on_give_up=gave_up.set_result,
        )
        log.info("%s has joined from %s. Transport: %s", replica.name, replica.address, route)
        replica.transport = route
        sender.add(peer)
        try:
            cause = await gave_up
        finally:
            sender.remove(peer)
        # One that has served before may have met a passing fault, and is free to join again.
        error_type = RefusedError if replica.version is None else PacelineError
        raise error_type(f"its refits keep failing: {cause}")
