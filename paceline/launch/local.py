"""Runs a trainer and its replicas as child processes on this machine."""

import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence

import grpc

from paceline.checks.gpus import find_gpus
from paceline.checks.preflight import ROWS_AT_LAUNCH, preflight
from paceline.config import Config
from paceline.errors import STOPPED, PacelineError, Stopped
from paceline.extras import require_installed
from paceline.launch.child import Child
from paceline.launch.placement import Process, place
from paceline.launch.resources import environment, fit_to_gpus, shares_gpu
from paceline.net.address import join_address, reachable_host, split_address
from paceline.net.channels import connect_blocking
from paceline.processes import stop_signals
from paceline.run_folder import RunFolder
from paceline.v1 import trainer_pb2, trainer_pb2_grpc

_TICK_SECONDS = 0.1
_STATUS_SECONDS = 1
_CHECKPOINT_SECONDS = 1800
_LEASES_TO_REJOIN = 3
"""An evicted replica that is still away after this many leases counts as frozen."""


def check_local(config: Config) -> None:
    """Raises if the run's replicas cannot start on this machine."""
    if config.rollout.engine in ("vllm", "megatron"):
        require_installed(config.rollout.engine, "rollout.engine")
    if config.rollout.nodes > 1:
        raise PacelineError("rollout.nodes is above 1, and this is one machine: use paceline slurm")


def prepare(config: Config) -> RunFolder:
    """Checks that the run can start on this machine, and creates its folder."""
    check_local(config)
    preflight(config, ROWS_AT_LAUNCH)
    folder = RunFolder(config.run.dir)
    folder.create()
    return folder


class Screen:
    """Shows the launcher's messages on stderr, which leaves stdout to a command's result."""

    wants_stop = False
    """Setting this stops the run as an interrupt does."""

    def say(self, text: str) -> None:
        print(text, file=sys.stderr)

    def refresh(self, status: trainer_pb2.GetStatusResponse | None) -> None:
        """Is called at every tick, with the trainer's status if it was asked and answered."""


class Launcher:
    """Starts the services as child processes, restarts failed replicas, and stops them all."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        display: Screen,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Every child gets the variables in `env`."""
        self._config, self._folder, self._display = config, folder, display
        self._env = dict(env or {})
        self._gpus = find_gpus()
        self._replicas: list[Child] = []
        self._stub: trainer_pb2_grpc.TrainerServiceStub | None = None
        self._has_served: set[str] = set()
        self._last_seen: dict[str, float] = {}
        """When each replica's present process was last in the fleet."""
        self._asked_at = 0.0
        self.signals: list[int] = []
        """These signals have asked the run to stop."""

    def run(self, command: str, arguments: list[str]) -> None:
        """Returns when the run has finished. `command` is `trainer`, or else `evaluator`."""
        self._trains = command == "trainer"
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            for number in stop_signals():
                signal.signal(number, self._count_signal)
        processes = place(self._config, len(self._gpus), one_node=True, trains=self._trains)
        fitted = fit_to_gpus(self._config, processes, self._gpus)
        time_shared = self._trains and fitted.rollout.time_shared
        if fitted is not self._config:  # The trainer cannot tell that replicas will share its GPU.
            keys = "recompute", "micro_batch_tokens"
            arguments = [*arguments, *(f"trainer.{k}={getattr(fitted.trainer, k)}" for k in keys)]
        if time_shared and not self._config.rollout.time_shared:
            self._display.say("The trainer and the replicas take turns, as both would not fit.")
            arguments = [*arguments, "rollout.colocate=turns"]
        old_address, log = self._address_stamp(), self._folder.log("trainer")
        env = self._environment(processes[0].gpus if self._trains else ())
        self._trainer = Child(command, [command, "--", *arguments], env, log)
        try:
            while self._trainer.status is None and not self._is_stopping:
                if not self._stub and self._address_stamp() != old_address:
                    self._start_replicas(processes, time_shared)
                self._tick()
                self._supervise()
        finally:
            self._stop_trainer()
            for child in self._trainer, *self._replicas:
                child.kill()
        if self._trainer.status == STOPPED or (
            self._is_stopping and (self._trainer.status or 0) < 0
        ):
            raise Stopped
        if self._trainer.status:
            raise PacelineError(self._trainer.failure_report())

    @property
    def _is_stopping(self) -> bool:
        return bool(self.signals) or self._display.wants_stop

    def _count_signal(self, number: int, _: object) -> None:
        # A closing terminal sends SIGHUP twice, which must not pass for "skip the checkpoint".
        if number != signal.SIGHUP or not self.signals:
            self.signals.append(number)

    def _address_stamp(self) -> int:
        return self._folder.address.stat().st_mtime_ns if self._folder.address.exists() else 0

    def _environment(self, gpus: Sequence[int]) -> dict[str, str]:
        return environment(self._config, [self._gpus[index].name for index in gpus]) | self._env

    def _start_replicas(self, processes: list[Process], time_shared: bool) -> None:
        # `trainer.advertise` is not used, as it may lead here only from outside.
        host = reachable_host(split_address(self._config.trainer.listen)[0])
        address = join_address(host, split_address(self._folder.address.read_text().strip())[1])
        self._stub = trainer_pb2_grpc.TrainerServiceStub(connect_blocking(address))
        for index, replica in enumerate(p for p in processes if p.role == "replica"):
            name, env = f"replica-{index}", self._environment(replica.gpus)
            arguments = ["rollout", "--trainer", address, "--name", name]
            if shares_gpu(replica, processes, time_shared):
                arguments.append("--shared-gpu")
            self._replicas.append(Child(name, arguments, env, self._folder.log(name)))

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        for warning in self._trainer.warnings():
            self._display.say(f"warning: {warning}")
        for replica in self._replicas:
            if replica.name not in self._has_served:  # The trainer reports what goes wrong later.
                for warning in replica.warnings():
                    self._display.say(f"warning: {replica.name}: {warning}")
        self._display.refresh(self._status())

    def _status(self) -> trainer_pb2.GetStatusResponse | None:
        # Each call takes the GIL from the learner, and after the start only feeds the bar.
        have_served = self._has_served and all(r.name in self._has_served for r in self._replicas)
        if not self._stub or (have_served and time.monotonic() < self._asked_at + _STATUS_SECONDS):
            return None
        self._asked_at = time.monotonic()
        try:
            status = self._stub.GetStatus(trainer_pb2.GetStatusRequest(), timeout=1)
        except grpc.RpcError:
            return None
        self._has_served |= {r.name for r in status.replicas if r.HasField("version")}
        self._kill_frozen(status)
        return status

    def _kill_frozen(self, status: trainer_pb2.GetStatusResponse) -> None:
        """Kills replicas that were evicted and never came back, so that they are restarted."""
        now, patience = time.monotonic(), _LEASES_TO_REJOIN * self._config.rollout.lease
        # A replica that rejoins before its eviction gets a suffix.
        listed = {replica.name.partition("+")[0]: replica for replica in status.replicas}
        for child in self._replicas:
            seen = listed.get(child.name)
            is_leaving = status.state == trainer_pb2.RUN_STATE_ENDING or (seen and seen.draining)
            if child.status is not None or is_leaving:
                self._last_seen.pop(child.name, None)
            elif seen:
                self._last_seen[child.name] = now
            elif now - self._last_seen.get(child.name, now) > patience:
                self._display.say(f"warning: {child.name} is frozen, so it is killed")
                child.kill()

    def _supervise(self) -> None:
        limit = self._config.rollout.max_restarts
        for replica in [replica for replica in self._replicas if replica.status]:
            replica.kill()  # What it started may still be there.
            self._last_seen.pop(replica.name, None)
            if replica.name not in self._has_served:  # It would only fail in the same way again.
                raise PacelineError(replica.failure_report())
            warning = f"warning: {replica.name} {replica.describe_exit()}"
            if replica.restarts < limit:
                count = f"restart {replica.restarts + 1} of {limit}"
                self._display.say(f"{warning}; {count}. Its log is {replica.log}")
                replica.start()
                continue
            self._replicas.remove(replica)
            if all(other.status == 0 for other in self._replicas):  # Those were drained.
                raise PacelineError(f"no restarts are left; {replica.failure_report()}")
            self._display.say(f"{warning}, with no restarts left")

    def _stop_trainer(self) -> None:
        """Stops the trainer and waits for its checkpoint, unless another signal comes."""
        if self._trainer.status is None:
            if self._has_served and self._trains:
                self._display.say("Writing a checkpoint. Interrupt again to stop without one.")
            self._trainer.terminate()
        deadline, signals = time.monotonic() + _CHECKPOINT_SECONDS, len(self.signals)
        while self._trainer.status is None and len(self.signals) == signals:
            self._tick()
            if time.monotonic() > deadline:
                break
        self._tick()
