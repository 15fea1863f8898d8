"""Runs one replica, from its first call to the trainer to its exit."""

import asyncio
import functools
import gc
import logging
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from paceline.config import Config
from paceline.models.hf import weight_shapes
from paceline.models.lora.targets import adapter_layout
from paceline.models.spec import ModelSpec, digests
from paceline.models.transfer import write_files
from paceline.net import prometheus
from paceline.net.address import (
    is_loopback,
    is_wildcard,
    join_address,
    local_host_towards,
    split_address,
)
from paceline.net.server import Server
from paceline.plugins import kept_code
from paceline.torch_utils.devices import claim_gpu, default_device, gpu_uuid
from paceline.v1.trainer_pb2 import Device, Hello, RegisterResponse
from refit.receiver import FrozenReceiver, Receiver
from refit.service import RefitService
from refit.transports.base import Source
from rollout_svc import membership, metrics
from rollout_svc.api.generate import GenerateService
from rollout_svc.api.rollout import RewardPools, RolloutService
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.runner import EngineRunner
from rollout_svc.envs.reward_pool import RewardPool
from rollout_svc.envs.teachers import Teachers
from rollout_svc.inference.generator import Generator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """The flags of `paceline rollout`."""

    trainer: str
    name: str
    listen: str | None = None
    advertise: str | None = None
    transport: str = ""
    shared_gpu: bool = False
    patience: float = 600
    max_batch: int | None = None
    prometheus: str | None = None
    rendezvous: str | None = None
    observes: bool = False
    """An observer, such as `paceline serve`, takes the weights and no prompts."""


async def serve(options: Options) -> None:
    """Returns when the run is over, or once a SIGTERM has drained this replica."""
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        async with prometheus.serving(options.prometheus, metrics.REGISTRY):
            replica = Replica(options, default_device(), Path(folder))
            running = asyncio.create_task(replica.run())
            for number in signal.SIGTERM, signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, replica.drain, running)
            await asyncio.wait([running])
            if not running.cancelled():
                running.result()
            if replica.built.done():
                replica.built.result()[0].runner.close()  # Its other nodes end with success.


@dataclass(frozen=True)
class _Services:
    """What a replica builds once, and keeps when the trainer restarts."""

    server: Server
    rollouts: RolloutService
    refits: RefitService
    generate: GenerateService
    host: str
    digests: dict[str, str]


class Replica:
    """Registers with a trainer, builds an engine, and serves in its fleet until told to leave."""

    def __init__(self, options: Options, device: torch.device, folder: Path) -> None:
        self._options, self._device, self._folder = options, device, folder
        self._gpu = gpu_uuid(device)
        self._draining = asyncio.Event()
        self._in_fleet = False
        self.built: asyncio.Future[tuple[Generator, str]] = asyncio.Future()
        """This future gets the engine's generator, and the name of the run's model."""

    def drain(self, running: asyncio.Task[None]) -> None:
        """Leaves once the work is done, or at once if outside the fleet or asked a second time."""
        if self._draining.is_set() or not self._in_fleet:
            running.cancel()
        log.info("Draining")
        self._draining.set()

    async def run(self) -> None:
        run, config = await self._register()
        services = await self._build(run, config)
        following = asyncio.create_task(self._follow(services, run, config))
        crashed = asyncio.shield(asyncio.wrap_future(services.rollouts.runner.crashed))
        try:
            done, _ = await asyncio.wait([following, crashed], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            following.cancel()
            await services.rollouts.close()
            await services.server.stop()
            crashed.cancel()

    async def _register(self) -> tuple[RegisterResponse, Config]:
        run = await membership.register(self._options.trainer, self._gpu, self._options.patience)
        return run, Config.model_validate_json(run.config_json)

    async def _build(self, run: RegisterResponse, config: Config) -> _Services:
        options, host = self._options, local_host_towards(self._options.trainer)
        server = Server(options.listen or join_address(host, 0))
        reward_pools = await self._start_reward_pools(run, config)
        await asyncio.to_thread(write_files, self._folder, run.files, config.model)
        spec = ModelSpec.load(self._folder, config, self._device)
        file_digests, shapes = digests(dict(run.files), config), weight_shapes(spec)
        adapters = await asyncio.to_thread(adapter_layout, spec, config.lora)
        teachers = None
        if not options.observes:  # They load first, as an engine takes what is left of the GPU.
            teachers = await asyncio.to_thread(Teachers, config, spec, self._device)

        max_running = options.max_batch or config.rollout.max_running
        engine_config = EngineConfig(
            config.rollout.model_copy(update={"max_running": max_running}),
            spec,
            self._device,
            shares_gpu=self._shares_gpu(run, config),
            reports_experts=config.trainer.router_replay,
            rendezvous=options.rendezvous,
            on_loopback=is_loopback(host),
            adapters=adapters,
            deterministic=config.run.deterministic,
        )
        runner = EngineRunner(engine_config)
        await asyncio.wrap_future(runner.started)
        # A full collection of the objects that exist by now would stop decoding for 0.4 s.
        gc.freeze()
        rollouts = RolloutService(runner, spec, config, reward_pools, teachers)
        into = runner.swap, self._device, runner.workers
        receiver = Receiver(adapters.shapes if adapters else shapes, *into)
        frozen = FrozenReceiver(shapes, *into) if adapters else None
        on_commit = functools.partial(self._on_commit, server)
        refits = RefitService(receiver, self._device, on_commit, frozen)
        generator = Generator(runner, spec, set(run.end_token_ids))
        generate = GenerateService(generator, config)
        server.add("GenerateService", generate)
        server.add("RolloutService", rollouts)
        server.add("RefitService", refits)
        await server.start()
        self.built.set_result((generator, config.model.name))
        return _Services(server, rollouts, refits, generate, host, file_digests)

    def _shares_gpu(self, run: RegisterResponse, config: Config) -> bool:
        # The trainer cannot know of a replica that is still starting.
        is_second = bool(self._gpu) and not claim_gpu(self._gpu)
        is_beside = run.gpu_is_shared and not config.rollout.time_shared
        return self._options.shared_gpu or is_second or is_beside

    async def _on_commit(self, server: Server, version: int, pause: float) -> None:
        metrics.VERSION.set(version)
        metrics.REFIT_PAUSE_SECONDS.observe(pause)
        await server.set_serving(self._in_fleet)

    async def _start_reward_pools(self, run: RegisterResponse, config: Config) -> RewardPools:
        kept = await asyncio.to_thread(kept_code.load, config.run.dir, run.kept_code_sha256)
        views = zip(config.by_environment().items(), run.reward_sha256.split(","), strict=True)
        pools = {name: RewardPool(view, sha256, kept) for (name, view), sha256 in views}
        if not self._options.observes:
            await asyncio.gather(*(pool.start() for pool in pools.values()))
        return pools

    async def _follow(self, services: _Services, run: RegisterResponse, config: Config) -> None:
        """Joins the fleet, and joins again after an eviction or a restart of the trainer."""
        while not await self._join(services, run, config) and not self._draining.is_set():
            await asyncio.sleep(0.25)
            incarnation, reward_pools = run.incarnation, services.rollouts.reward_pools
            run, config = await self._register()
            if run.incarnation != incarnation:  # The rewards may have changed.
                services.rollouts.close_pools()
                reward_pools = await self._start_reward_pools(run, config)
            services.rollouts.follow(config, reward_pools)
            services.generate.follow(config)

    async def _join(self, services: _Services, run: RegisterResponse, config: Config) -> bool:
        """Serves in the fleet. Returns True when told to leave, and False when cut off."""
        options, server = self._options, services.server
        host = options.advertise or (services.host if is_wildcard(server.host) else server.host)
        engine = services.rollouts.runner.started.result()
        hello = Hello(
            incarnation=run.incarnation,
            name=options.name,
            address=join_address(host, server.port),
            gpu=self._gpu,
            digests=services.digests,
            max_running=0 if options.observes else engine.max_running,
            transport=options.transport,
            devices=[Device(**one) for one in services.rollouts.runner.workers.devices],
        )
        trainer_host, lease = split_address(options.trainer)[0], config.rollout.lease
        services.refits.follow(Source(run.incarnation, trainer_host, config.refit))
        log.info("Joining the trainer at %s, from %s", options.trainer, hello.address)
        self._in_fleet = True
        try:
            return await membership.join(options.trainer, hello, lease, self._draining)
        finally:
            self._in_fleet = False
            services.refits.follow(None)
            await server.set_serving(False)
