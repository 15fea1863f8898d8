"""`paceline slurm`, and the hidden commands that its scripts call."""

import os
import subprocess
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer()

_SBATCH_SECONDS = 120


@app.command()
def slurm(
    context: typer.Context,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[CONFIG] [a.b=value]... [-- generate|serve FLAGS]",
            help="A run to train. Or a command to launch, for which only slurm.* counts.",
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
    split = next((n for n, word in enumerate(arguments) if word in ("generate", "serve")), None)
    overrides, command = arguments[:split], [] if split is None else arguments[split:]
    has_config = overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0]))
    path = Path(overrides.pop(0)) if has_config else None
    if command and not join:
        script = _inference(context, path, overrides, command)
    elif path and not command:
        script = _joining(path, overrides) if join else _training(path, overrides)
    else:
        raise typer.BadParameter("give a config, or else generate or serve without --join")
    print(_submit(script) if submit else script, end="")


@app.command(hidden=True)
def free_address(peers: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    from paceline.launch.slurm import steps

    print(steps.free_address(peers or []))


@app.command(hidden=True)
def stop_when_deserted(address: str) -> None:
    from paceline.launch.slurm import steps

    steps.stop_when_deserted(address)


def _training(path: Path, overrides: list[str]) -> str:
    from paceline.checks.preflight import ROWS_AT_LAUNCH, check_inputs, check_run_folder
    from paceline.config import load_config
    from paceline.launch.slurm import scripts
    from paceline.models.length import with_default_length

    config = load_config(path, overrides)
    check_run_folder(config)
    if not config.slurm.container:  # What the reward imports may be in the image alone.
        check_inputs(with_default_length(config), ROWS_AT_LAUNCH)
    return scripts.training(path, overrides, config)


def _joining(path: Path, overrides: list[str]) -> str:
    from paceline.config import load_config
    from paceline.errors import PacelineError
    from paceline.launch.slurm import scripts
    from paceline.run_folder import RunFolder

    config = load_config(path, overrides)
    folder = RunFolder(config.run.dir)
    if not folder.address.exists() or folder.model_is_newest():
        raise PacelineError(f"{folder.root} holds no live run to join")
    ours = config.rollout
    theirs = load_config(folder.config).rollout if folder.config.exists() else ours
    if (ours.ranks, ours.nodes) != (theirs.ranks, theirs.nodes):
        raise PacelineError(
            f"the run's replicas have {theirs.ranks} ranks on {theirs.nodes} nodes, not "
            f"{ours.ranks} on {ours.nodes}: give the same rollout settings, or {folder.config}"
        )
    return scripts.joining(path, config)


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


def _submit(script: str) -> str:
    from paceline.errors import PacelineError

    try:
        result = subprocess.run(
            ["sbatch", "--parsable"],
            input=script,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            timeout=_SBATCH_SECONDS,
        )
    except OSError as error:
        raise PacelineError(f"cannot run sbatch: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise PacelineError(f"sbatch did not answer in {_SBATCH_SECONDS} s: see squeue") from None
    if result.returncode:
        raise PacelineError("sbatch refused the job")  # It has said why.
    return result.stdout.strip().partition(";")[0] + "\n"
