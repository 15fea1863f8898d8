"""Finds a run's status, from its trainer if one answers, and otherwise from its folder."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import grpc

from paceline.client import Client
from paceline.config.yaml_io import load_yaml
from paceline.errors import CallError, PacelineError
from paceline.net.address import split_address
from paceline.net.channels import connect_blocking
from paceline.run_folder import RunFolder, read_jsonl_backwards

_TIMEOUT_SECONDS = 3
_NO_TRAINER = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNIMPLEMENTED


def find(run: str | None) -> dict[str, Any]:
    """Returns the status of a run folder, of a trainer's address, or of the newest run."""
    found = _find(run or _newest_run())
    metrics = found["metrics"].items()  # JSON has no NaN or infinity, so those are left out.
    return found | {"metrics": {k: v for k, v in metrics if v is not None and math.isfinite(v)}}


def health(address: str) -> str:
    """Returns a service's answer to gRPC's health check, such as SERVING."""
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    stub = health_pb2_grpc.HealthStub(connect_blocking(address))
    try:
        answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        raise PacelineError(f"no answer from {address}: {error.details()}") from None
    return answer.ServingStatus.Name(answer.status)


def _newest_run() -> str:
    if not (addresses := list(Path("runs").glob("*/address"))):
        raise PacelineError("there is no run in runs/: name a run folder, or HOST:PORT")
    return str(max(addresses, key=lambda path: path.stat().st_mtime).parent)


def _find(run: str) -> dict[str, Any]:
    folder = RunFolder(Path(run))
    if not folder.address.is_file():
        try:
            split_address(run)
        except ValueError:
            raise PacelineError(f"{run} is neither a run folder nor HOST:PORT") from None
        return _ask(run)
    settings = _settings(folder)
    recorded = _recorded(folder, settings)
    if recorded["state"] == "finished" and not _was_started_again(folder):
        return recorded
    try:
        live = _ask(folder.address.read_text())
    except CallError as error:
        if error.code in _NO_TRAINER:
            return recorded
        raise
    # Another run may have the port by now.
    is_ours = live["folder"] == settings.get("run", {}).get("dir", live["folder"])
    return live if is_ours or Path(live["folder"]) == folder.root.resolve() else recorded


def _ask(address: str) -> dict[str, Any]:
    with Client(address, timeout=_TIMEOUT_SECONDS) as client:
        return dataclasses.asdict(client.status())


def _settings(folder: RunFolder) -> dict[str, Any]:
    try:
        return load_yaml(folder.config)
    except PacelineError:
        return {}  # It is written once the model has loaded.


def _recorded(folder: RunFolder, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns what the folder says of a run with no trainer."""
    row = next(read_jsonl_backwards(folder.metrics), {})
    steps = settings.get("grpo", {}).get("steps")
    step, saved = row.pop("step", None), folder.steps_saved()
    return {
        "state": "finished" if folder.model_is_newest() and step == steps else "not running",
        "step": step,
        "steps": steps,
        "model": settings.get("model", {}).get("name"),
        "folder": str(folder.root),
        "metrics": row,
        "checkpoint": str(saved[-1]) if saved else None,
        "replicas": [],
    }


def _was_started_again(folder: RunFolder) -> bool:
    return folder.address.stat().st_mtime > folder.model.stat().st_mtime
