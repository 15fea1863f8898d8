"""Shows a run and its fleet as tables, for `paceline status`."""

import json
from typing import Annotated, Any

import typer

from paceline.cli.common import check_address

_SHOWN = "reward/mean", "eval/reward", "lag/max", "time/step", "time/exposed_generation"


def status(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN or HOST:PORT]", help="Default: the newest run in runs/."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    health: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Only probe a service: exit with 0 if SERVING."),
    ] = None,
) -> None:
    """Show a run and its fleet."""
    from paceline import run_status

    if health is not None:
        if run or as_json:
            raise typer.BadParameter("--health takes no run, and no --json")
        check_address(health)
        answer = run_status.health(health)
        print(answer)
        raise typer.Exit(0 if answer == "SERVING" else 1)
    found = run_status.find(run)
    print(json.dumps(found, indent=1) if as_json else "\n".join(_lines(found)))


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
    return [*lines, "", *_table([header, *map(_cells, found["replicas"])])]


def _cells(replica: dict[str, Any]) -> list[Any]:
    state, version = "serving" if replica["capacity"] else "following", replica["version"]
    if version is None:
        state, version = "joining", "-"
    state = "draining" if replica["draining"] else state
    groups = f"{replica['groups']}/{replica['capacity']}"
    return [replica["name"], replica["address"], state, version, groups, replica["transport"]]


def _table(rows: list[list[Any]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows]
