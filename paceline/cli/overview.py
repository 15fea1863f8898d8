"""What `paceline status` finds out about a run, and how it shows that."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import grpc

from paceline.cli.common import check_address
from paceline.client import Client, Replica
from paceline.config.yaml_io import load_yaml
from paceline.errors import CallError, PacelineError
from paceline.net.address import split_address
from paceline.net.channels import connect_blocking
from paceline.run_folder import RunFolder, each_row_backwards

_TIMEOUT_SECONDS = 3
_NO_TRAINER = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNIMPLEMENTED
_SHOWN = "reward/mean", "eval/reward", "lag/max", "time/step", "time/exposed_generation"


def show(run: str | None, as_json: bool) -> None:
    found = _find(run or _newest_run())
    # JSON has no NaN or infinity.
    found["metrics"] = {k: v for k, v in found["metrics"].items() if _is_finite(v)}
    print(json.dumps(found, indent=1) if as_json else "\n".join(_lines(found)))


def is_serving(address: str) -> bool:
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    check_address(address)
    stub = health_pb2_grpc.HealthStub(connect_blocking(address))
    try:
        answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        raise PacelineError(f"no answer from {address}: {error.details()}") from None
    print(answer.ServingStatus.Name(answer.status))
    return answer.status == answer.SERVING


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
    """What the folder says of a run with no trainer."""
    row, steps = next(each_row_backwards(folder.metrics), {}), settings.get("grpo", {}).get("steps")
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


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _lines(found: dict[str, Any]) -> list[str]:
    facts = {
        "state": found["state"],
        "step": found["step"] is not None and f"{found['step']} of {found['steps']}",
        "model": found["model"],
        "folder": found["folder"],
        "checkpoint": found.get("checkpoint"),
        "submitted prompts waiting": found.get("waiting_prompts"),
        **{name: f"{found['metrics'][name]:.3g}" for name in _SHOWN if name in found["metrics"]},
    }
    lines = _table([[name, fact] for name, fact in facts.items() if fact])
    if found["state"] == "not running":
        return [*lines, "", "No trainer answers. Add run.resume=true to its command to continue."]
    if not found["replicas"]:
        return lines if found["state"] == "finished" else [*lines, "", "No replica has joined."]
    header = ["replica", "address", "state", "version", "groups", "transport"]
    return [*lines, "", *_table([header, *(_cells(Replica(**r)) for r in found["replicas"])])]


def _cells(replica: Replica) -> list[Any]:
    state = "serving" if replica.capacity else "following"
    state = "draining" if replica.draining else "joining" if replica.version is None else state
    version = "-" if replica.version is None else replica.version
    groups = f"{replica.groups}/{replica.capacity}"
    return [replica.name, replica.address, state, version, groups, replica.transport]


def _table(rows: list[list[Any]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows]
