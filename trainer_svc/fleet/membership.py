"""Lets replicas into the fleet and the refit, and takes them out again."""

import asyncio
import itertools
import logging
from typing import Any

import grpc

from paceline.config import Config
from paceline.errors import PacelineError, RefusedError, describe
from paceline.net import rpc
from paceline.net.address import local_host_towards
from paceline.net.channels import connect
from paceline.net.server import MAX_GROUPS
from paceline.v1 import generate_pb2_grpc, refit_pb2_grpc, rollout_pb2_grpc
from paceline.v1 import trainer_pb2 as pb
from refit.sender import Peer, Sender
from trainer_svc.fleet.router import Fleet, ReplicaHandle

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_REMINDER_SECONDS = 60


class Membership:
    def __init__(self, config: Config, digests: dict[str, str], fleet: Fleet) -> None:
        self._config, self._digests, self._fleet = config, digests, fleet
        self._dismissed = False
        self.sender: asyncio.Future[Sender] = asyncio.Future()
        """Set once the learner has loaded. Replicas may join before that."""

    async def attend(self, hello: pb.Hello, context: grpc.aio.ServicerContext) -> None:
        """Returns when the replica has left, or raises why it was put out."""
        self._check(hello)
        async with connect(hello.address) as channel:
            replica = self._replica(hello, channel)
            self._fleet.add(replica)
            following = asyncio.create_task(self._keep_refitted(replica, hello, channel))
            listening = asyncio.create_task(self._listen(replica, context))
            cause = "its connection closed"
            try:
                either = following, listening
                done, _ = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
                cause = ""
            except Exception as error:
                cause = describe(error)
                raise
            finally:
                following.cancel()
                listening.cancel()
                self._fleet.remove(replica)
                # A replica that is told to leave may hang up before this call has ended.
                if cause and not self._may_leave(replica):
                    log.warning("Lost %s: %s. Its prompts go elsewhere", replica.name, cause)
                else:
                    log.info("%s has left", replica.name)

    async def dismiss(self) -> None:
        """Tells every replica that the run is over."""
        self._dismissed = True
        for _ in range(int(self._config.rollout.lease / _POLL_SECONDS)):
            if self._fleet.replicas:
                await asyncio.sleep(_POLL_SECONDS)

    async def remind(self, address: str) -> None:
        """Says so, now and then, while there is no replica."""
        alone, has_had_one = 0, False
        while True:
            alone = 0 if self._fleet.workers else alone + 1
            has_had_one |= not alone
            if alone % _REMINDER_SECONDS == 1 and not self._dismissed:
                level = logging.WARNING if has_had_one or alone > 5 * 60 else logging.INFO
                log.log(level, "Waiting for a replica: paceline rollout --trainer %s", address)
            await asyncio.sleep(1)

    def _check(self, hello: pb.Hello) -> None:
        for part, digest in self._digests.items():
            if hello.digests.get(part) != digest:
                log.warning("Refused %s: it has another %s than this run", hello.name, part)
                raise RefusedError(f"it was built for another {part} than this run's")
        if self._config.run.deterministic and hello.max_running and self._fleet.workers:
            raise PacelineError("a deterministic run takes one replica at a time")

    def _replica(self, hello: pb.Hello, channel: grpc.aio.Channel) -> ReplicaHandle:
        names = itertools.chain([hello.name], (f"{hello.name}+{n}" for n in itertools.count(1)))
        name = next(name for name in names if name not in self._fleet.replicas)
        # Twice what runs at once: most completions of a group end long before its last.
        capacity = max(2, 2 * hello.max_running // self._config.grpo.group_size)
        capacity = min(capacity, MAX_GROUPS // 2)  # Cancelled calls take a moment to end.
        stub = rollout_pb2_grpc.RolloutServiceStub(channel)
        capacity = 1 if self._config.run.deterministic else capacity
        capacity = capacity if hello.max_running else 0
        generator = generate_pb2_grpc.GenerateServiceStub(channel)
        return ReplicaHandle(name, hello.address, stub, capacity, generator=generator)

    def _may_leave(self, replica: ReplicaHandle) -> bool:
        return self._dismissed or (replica.draining and not replica.load)

    async def _listen(self, replica: ReplicaHandle, context: Any) -> None:
        while not self._may_leave(replica):
            await context.write(pb.JoinResponse())
            async with rpc.deadline(self._config.rollout.lease, "heartbeat"):
                heartbeat = (await rpc.read(context)).heartbeat
            replica.draining |= heartbeat.draining
        await context.write(pb.JoinResponse(leave=True))

    async def _keep_refitted(self, replica: ReplicaHandle, hello: pb.Hello, channel: Any) -> None:
        """Ends only by raising that this replica cannot be refitted."""
        sender, gave_up = await asyncio.shield(self.sender), asyncio.Future[str]()
        try:
            route = sender.choose_route(hello.transport or self._config.refit.transport, hello.gpu)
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
