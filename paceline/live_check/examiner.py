"""Puts the check's run through its stages, over the API that any operator has."""

import contextlib
import functools
import json
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from paceline.client import Client, Replica, Status
from paceline.config import Config, load_config
from paceline.errors import CallError, PacelineError
from paceline.live_check import causes, verdicts
from paceline.live_check.report import Line, Report
from paceline.live_check.scratch import Scratch
from paceline.models.dims import ModelDims
from paceline.models.hub import check_model
from paceline.models.memory import adapter_parameters
from paceline.net.address import split_address

WAIT_SECONDS = 300
_STEPS, _MOST_STEPS = 3, 20
_IF_UNKNOWN = {
    "start": "see the errors below. If there are none, a firewall or a slow disk holds it up",
    "refit": "the ranks cannot reach each other. Try refit.transport=grpc, and NCCL_SOCKET_IFNAME",
    "recovery": "the replica's GPUs or ports were not freed, or the others still wait for it",
    "checkpoint": "the disk of run.dir is full or slow, or not every node can write to it",
}


class Examiner:
    """Runs on the first machine of `replica-0`, which it kills."""

    def __init__(self, real: Config, scratch: Scratch, report: Report, wants_gpus: bool) -> None:
        self._real, self._scratch, self._report = real, scratch, report
        self._config, self._wants_gpus = load_config(scratch.config), wants_gpus
        self._parameters = _bytes_in(scratch.model, "*.safetensors") // 2
        dims = ModelDims.of(check_model(real.model))
        self._scale = dims.parameters / self._parameters
        if real.lora.rank:  # Refits and checkpoints then hold the adapters alone.
            own = ModelDims.of(json.loads((scratch.model / "config.json").read_bytes()))
            self._scale = adapter_parameters(real, dims) / adapter_parameters(real, own)
        self._logs = scratch.logs
        self._rows: list[dict[str, float]] = []
        self._client: Client

    def run(self) -> None:
        """Reports each stage, until one cannot be finished. It leaves the run paused."""
        stages = self._start, self._refit, self._recovery, self._checkpoint
        for (topic, default), stage in zip(_IF_UNKNOWN.items(), stages, strict=True):
            try:
                for line in stage():
                    self._report.add(line)
            except PacelineError as error:
                with contextlib.suppress(PacelineError):  # The launcher may be about to say more.
                    self._wait(lambda: False, "the run's end", seconds=5)
                text = causes.read_log(self._scratch.ended).strip() or str(error)
                self._report.add(causes.failure(topic, text, self._logs, default))
                return

    def stop(self) -> None:
        with contextlib.suppress(OSError, PacelineError):
            Client(self._scratch.run.address.read_text(), timeout=30).stop()

    def _start(self) -> Iterator[Line]:
        began, address = time.monotonic(), self._scratch.run.address
        self._wait(address.exists, "the trainer to listen")
        self._client = Client(address.read_text(), timeout=WAIT_SECONDS)
        self._wait(lambda: self._client.status().state != "starting", "the trainer to load")
        self._client.pause()
        threading.Thread(target=self._follow_metrics, daemon=True).start()
        for name in (f"replica-{n}" for n in range(self._config.rollout.replicas)):
            self._wait(functools.partial(self._has_started, name), f"{name} to serve")
        logs = "\n".join(map(causes.read_log, self._logs.glob("*.log")))
        choices = sorted(set(re.findall(r" INFO ((?:Learner|Engine): .*)", logs)))
        stand_in = f"The model has {self._parameters / 1e6:,.1f} million random parameters"
        text = f"the trainer and each replica were ready in {time.monotonic() - began:.0f} s"
        yield Line("ok", "start", text, details="\n".join([stand_in, *choices]))
        for warning in sorted(set(re.findall(r"^[\d-]+ [\d:,]+ WARNING (.*)", logs, re.M))):
            yield Line("warn", "start", warning)
        yield from verdicts.devices(self._client.status(), self._config, self._wants_gpus)

    def _refit(self) -> Iterator[Line]:
        with self._decoding():
            rows = self._train(_STEPS)
            while not rows[-1].get("kl", 0) >= verdicts.MOVED and len(rows) < _MOST_STEPS:
                rows += self._train(1)
        status, trainer_log = self._client.status(), causes.read_log(self._logs / "trainer.log")
        if re.search(r"WARNING .*([Bb]roadcast|refit|Lost )", trainer_log):
            text = "transfers failed, so the figures below may be those of the slow way round"
            yield causes.failure("refit", text, self._logs, _IF_UNKNOWN["refit"])
        logs = (causes.read_log(self._scratch.run.log(r.name)) for r in status.replicas)
        since_joining = [log.partition("Joining the trainer")[2] for log in logs]
        yield verdicts.refit(status, rows, since_joining, self._scale)
        yield verdicts.logprobs(self._rows[0], rows, self._limit)

    def _recovery(self) -> Iterator[Line]:
        victim = _serving(self._client.status(), "replica-0")
        if not victim:
            raise PacelineError("replica-0 has left the fleet by itself")
        self._client.resume()
        _kill(victim)
        began = time.monotonic()
        self._train(2)
        went_on = time.monotonic() - began

        def is_back() -> bool:
            found = _serving(self._client.status(), victim.name)
            return bool(found and found.address != victim.address)

        self._wait(is_back, "replica-0 to serve again")
        text = (
            f"after a kill of replica-0, training went on within {went_on:.1f} s, "
            f"and it served again within {time.monotonic() - began:.1f} s"
        )
        rows = self._train(2)
        if rows[-1]["prompts/failed"]:
            cause = "rollout.max_retries is too low to outlast a replica"
            yield Line("FAIL", "recovery", f"{text}, but prompts failed", cause)
        elif verdicts.error(rows) > self._limit >= verdicts.error(self._rows[: _STEPS + 1]):
            cause = "a replica that joins late does not get all of the weights"
            yield Line("FAIL", "recovery", f"{text}, with other logprobs than the learner's", cause)
        else:
            yield Line("ok", "recovery", text)

    def _checkpoint(self) -> Iterator[Line]:
        # A paused run still computes its next gradient, and a checkpoint would wait for that.
        time.sleep(1.5 * self._rows[-1]["time/step"])
        began = time.monotonic()
        self._client.checkpoint()
        seconds = time.monotonic() - began
        if not (count := _bytes_in(self._scratch.run.checkpoints, "*/*")):
            raise PacelineError("this node does not see the checkpoint")
        yield verdicts.checkpoint(count, seconds, self._scale, self._real.slurm.grace)

    @property
    def _limit(self) -> float:
        """This much mismatch is explained by rounding."""
        if self._config.rollout.quantization != "none":
            return 1.2
        dtype = self._config.model.dtype
        return 1.01 if dtype == "float32" or (dtype == "auto" and not self._wants_gpus) else 1.1

    def _train(self, steps: int) -> list[dict[str, float]]:
        """Lets the run take steps, and pauses it. Returns the rows of those sampled from now on."""
        first = self._client.pause() + 2  # The batch of the next step may be sampled already.
        self._client.resume()
        self._wait(lambda: len(self._rows) >= first + steps - 1, f"step {first + steps - 1}")
        self._client.pause()
        return self._rows[first - 1 : first - 1 + steps]

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        """Keeps each replica decoding, as it is when a real run's refit arrives."""
        done = threading.Event()

        def generate() -> None:
            with contextlib.suppress(CallError):  # The steps fail too, and are reported.
                while not done.is_set():
                    self._client.generate("0", raw=True, max_tokens=64)

        if not self._config.rollout.time_shared:  # The learner would never get its turn.
            for _ in range(self._config.rollout.replicas):
                threading.Thread(target=generate, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _follow_metrics(self) -> None:
        with contextlib.suppress(CallError):
            for row in self._client.metrics(from_step=1):
                self._rows.append(row)

    def _has_started(self, name: str) -> bool:
        """Raises if the replica has failed, as a Slurm job would only start it again."""
        if re.search(r"^(srun: )?error: ", causes.read_log(self._scratch.run.log(name)), re.M):
            raise PacelineError(f"{name} failed as it started")
        return bool(_serving(self._client.status(), name))

    def _wait(
        self, condition: Callable[[], object], what: str, seconds: int = WAIT_SECONDS
    ) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self._scratch.ended.exists():
                raise PacelineError("the run ended")
            if time.monotonic() > deadline:
                raise PacelineError(f"it waited {seconds} s for {what}")
            time.sleep(0.1)


def _bytes_in(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))


def _serving(status: Status, name: str) -> Replica | None:
    """Finds a replica that has weights. One that rejoins before its eviction has a suffix."""
    named = (r for r in reversed(status.replicas) if r.name.partition("+")[0] == name)
    return next((replica for replica in named if replica.version is not None), None)


def _kill(replica: Replica) -> None:
    """Kills the process of this machine that listens at the replica's address."""
    address = split_address(replica.address)
    for found in psutil.net_connections("tcp"):
        own = found.laddr and (found.laddr.ip.removeprefix("::ffff:"), found.laddr.port)
        if own == address and found.status == psutil.CONN_LISTEN and found.pid:
            os.kill(found.pid, signal.SIGKILL)
            return
    raise PacelineError(f"no process here listens at {replica.address}, so none can be killed")
