"""Defines `paceline slurm`, and the hidden commands that its scripts call."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli.common import ConfigFile, Overrides


def slurm(
    context: typer.Context,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[CONFIG] [a.b=value]... [-- check --live | generate|serve FLAGS]",
            help="A run to train or check. Or a command to launch, for which only slurm.* counts.",
        ),
    ],
    submit: Annotated[
        bool, typer.Option("--submit", help="Give it to sbatch, and print the job's id.")
    ] = False,
    join: Annotated[
        bool, typer.Option("--join", help="Only add rollout.replicas replicas to the live run.")
    ] = False,
) -> None:
    """Print an sbatch script, or submit it."""
    from paceline.launch.slurm import scripts

    commands = (n for n, word in enumerate(arguments) if word in ("check", "generate", "serve"))
    split = next(commands, len(arguments))
    overrides, command = arguments[:split], arguments[split:]
    has_config = overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0]))
    path = Path(overrides.pop(0)) if has_config else None
    if command[:1] == ["check"]:
        if command[1:] != ["--live"] or join or not path:
            raise typer.BadParameter("write CONFIG [a.b=value]... -- check --live")
        script = scripts.checking(path, overrides)
    elif command and not join:
        script = _inference(context, path, overrides, command)
    elif path and not command:
        script = scripts.joining(path, overrides) if join else scripts.training(path, overrides)
    else:
        raise typer.BadParameter("give a config, or else generate or serve without --join")
    print(scripts.submit(script) if submit else script, end="")


def free_address(peers: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    from paceline.launch.slurm import steps

    print(steps.free_address(peers or []))


def stop_when_deserted(address: str) -> None:
    from paceline.launch.slurm import steps

    steps.stop_when_deserted(address)


def live_check(step: str, folder: Path, config: ConfigFile, overrides: Overrides = None) -> None:
    from paceline.config import load_config
    from paceline.live_check.job import run_step

    run_step(step, folder, load_config(config, overrides or []))


def _inference(context: Any, path: Path | None, overrides: list[str], command: list[str]) -> str:
    from paceline.config.load import read_settings, validated
    from paceline.config.parallel import ParallelConfig
    from paceline.config.slurm import SlurmConfig
    from paceline.errors import PacelineError
    from paceline.launch.slurm import scripts
    from paceline.net.address import is_loopback
    from paceline.net.auth import api_key

    if other := [text for text in overrides if not text.startswith("slurm.")]:
        raise PacelineError(f"{other[0]} cannot apply to {command[0]}, which takes flags")
    settings = read_settings(path, overrides)
    own = {key[6:]: value for key, value in settings.items() if key.startswith("slurm.")}
    slurm = validated(SlurmConfig, own, "slurm.")

    # These come first, so that the user's flags win. Port 0 leaves the choice to the script.
    name, *words = command
    words = ["--host", "0.0.0.0", "--port", "0", *words] if name == "serve" else words
    root = context.find_root()
    flags = root.command.get_command(root, name).make_context(name, words[:], root).params
    if flags.get("rendezvous"):
        raise PacelineError("--rendezvous cannot apply: the job finds one for itself")
    is_public = name == "serve" and not is_loopback(flags["host"])
    if is_public:
        api_key(flags["host"])  # Or the job would fail once it had queued.
    ranks, nodes = ParallelConfig.of(flags).world_size, flags.get("nodes", 1)
    return scripts.inference(
        slurm, [name, *words], ranks, nodes, port=flags.get("port"), is_public=is_public
    )
