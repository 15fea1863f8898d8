"""One replica, from its first call to the trainer to its exit."""

import asyncio
import logging
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.models.hf import weight_shapes
from paceline.models.spec import ModelSpec, digests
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
from paceline.torch_utils.devices import default_device, gpu_uuid
from paceline.v1 import trainer_pb2
from refit.receiver import Receiver
from refit.service import RefitService, Source
from rollout_svc import membership, metrics
from rollout_svc.api.generate import GenerateService
from rollout_svc.api.rollout import PROGRESS_SECONDS, RolloutService
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.runner import EngineRunner
from rollout_svc.envs.reward_pool import RewardPool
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
    """It takes the weights and no prompts, for `paceline serve`."""


async def serve(options: Options) -> None:
    """Returns when the run is over, or once a SIGTERM has drained this replica."""
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        async with prometheus.serving(options.prometheus, metrics.REGISTRY):
            replica = Replica(options, default_device(), Path(folder))
            living = asyncio.create_task(replica.live())
            for number in signal.SIGTERM, signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, replica.drain, living)
            await asyncio.wait([living])
            if not living.cancelled():
                living.result()
            if replica.built.done():
                replica.built.result()[0].runner.close()  # Its other nodes end with success.


class Replica:
    def __init__(self, options: Options, device: torch.device, folder: Path) -> None:
        self._options, self._device, self._folder = options, device, folder
        self._gpu = gpu_uuid(device)
        self._draining = asyncio.Event()
        self._in_fleet = False
        self.built: asyncio.Future[tuple[Generator, str]] = asyncio.Future()
        """Gets the engine's generator, and the name of the run's model."""

    def drain(self, living: asyncio.Task[None]) -> None:
        """Outside the fleet there is nothing to finish, and a second signal means now."""
        if self._draining.is_set() or not self._in_fleet:
            living.cancel()
        log.info("Draining")
        self._draining.set()

    async def live(self) -> None:
        run = await self._register()
        await self._build(run)
        following = asyncio.create_task(self._follow(run))
        crashed = asyncio.shield(asyncio.wrap_future(self._rollouts.runner.crashed))
        try:
            done, _ = await asyncio.wait([following, crashed], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            following.cancel()
            self._rollouts.reward_pool.close()
            await self._rollouts.episodes.close()
            await self._server.stop()
            crashed.cancel()

    async def _register(self) -> trainer_pb2.RegisterResponse:
        return await membership.register(self._options.trainer, self._gpu, self._options.patience)

    async def _build(self, run: trainer_pb2.RegisterResponse) -> None:
        """Once: a replica keeps its engine when the trainer restarts."""
        config = Config.model_validate_json(run.config_json)
        self._host = local_host_towards(self._options.trainer)
        self._server = Server(self._options.listen or join_address(self._host, 0))
        reward_pool = await self._scorer(run)
        for name, content in run.files.items():
            if Path(name).name != name:
                raise PacelineError(f"the trainer sent a file with the unsafe name {name!r}")
            (self._folder / name).write_bytes(content)
        spec = ModelSpec.load(self._folder, config, self._device)
        self._digests, shapes = digests(dict(run.files), config), weight_shapes(spec)

        batch = self._options.max_batch or config.rollout.max_running
        settings = config.rollout.model_copy(update={"max_running": batch})
        setup = EngineConfig(
            settings,
            spec,
            self._device,
            shares_gpu=self._options.shared_gpu or (run.gpu_is_shared and not settings.time_shared),
            reports_experts=config.trainer.router_replay,
            rendezvous=self._options.rendezvous,
            on_loopback=is_loopback(self._host),
        )
        runner = EngineRunner(setup)
        self._max_running = (await asyncio.wrap_future(runner.started)).max_running
        self._rollouts = RolloutService(runner, spec, reward_pool)
        self._refits = RefitService(
            Receiver(shapes, runner.swap, self._device), self._device, self._committed
        )
        generator = Generator(runner, spec, set(run.end_token_ids))
        self._generate = GenerateService(generator, config)
        self._server.add("GenerateService", self._generate)
        self._server.add("RolloutService", self._rollouts)
        self._server.add("RefitService", self._refits)
        await self._server.start()
        self.built.set_result((generator, config.model.name))

    async def _committed(self, version: int, pause: float) -> None:
        metrics.VERSION.set(version)
        metrics.REFIT_PAUSE_SECONDS.observe(pause)
        await self._server.set_serving(self._in_fleet)

    async def _scorer(self, run: trainer_pb2.RegisterResponse) -> RewardPool:
        config = Config.model_validate_json(run.config_json)
        kept = await asyncio.to_thread(kept_code.load, config.run.dir, run.kept_code_sha256)
        reward_pool = RewardPool(config, run.reward_sha256, kept)
        if not self._options.observes:
            await reward_pool.start()
        return reward_pool

    async def _follow(self, run: trainer_pb2.RegisterResponse) -> None:
        """Joins, and joins again after an eviction or a restart of the trainer."""
        while not await self._attend(run) and not self._draining.is_set():
            await asyncio.sleep(0.25)
            run, before = await self._register(), run
            if run.incarnation != before.incarnation:  # The reward may have changed.
                self._rollouts.reward_pool.close()
                self._rollouts.reward_pool = await self._scorer(run)

    async def _attend(self, run: trainer_pb2.RegisterResponse) -> bool:
        config, options = Config.model_validate_json(run.config_json), self._options
        host = options.advertise or (
            self._host if is_wildcard(self._server.host) else self._server.host
        )
        hello = trainer_pb2.Hello(
            incarnation=run.incarnation,
            name=options.name,
            address=join_address(host, self._server.port),
            gpu=self._gpu,
            digests=self._digests,
            max_running=0 if options.observes else self._max_running,
            transport=options.transport,
        )
        trainer_host = split_address(options.trainer)[0]
        self._refits.follow(Source(run.incarnation, trainer_host, self._host, config.refit))
        self._rollouts.progress_seconds = min(PROGRESS_SECONDS, config.rollout.stall_timeout / 4)
        self._generate.config = config
        log.info("Joining the trainer at %s, from %s", options.trainer, hello.address)
        self._in_fleet = True
        try:
            return await membership.attend(
                options.trainer, hello, config.rollout.lease, self._draining
            )
        finally:
            self._in_fleet = False
            self._refits.follow(None)
            await self._server.set_serving(False)
