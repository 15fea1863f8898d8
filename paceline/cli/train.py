"""Defines `paceline train`, and the commands that look at its inputs first: `check` and `data`."""

import itertools
import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.common import ConfigFile, Overrides, outlive_the_terminal


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run a trainer and its replicas on this machine."""
    from paceline.config import load_config
    from paceline.launch.local import Launcher, prepare
    from paceline.launch.progress import Display
    from paceline.models.length import with_default_length

    outlive_the_terminal()
    settings = with_default_length(load_config(config, overrides or []))
    folder = prepare(settings)
    with Display(settings, folder) as display:
        Launcher(settings, folder, display).run("trainer", [str(config), *(overrides or [])])
    display.summarise()


def check(
    config: ConfigFile,
    overrides: Overrides = None,
    live: Annotated[
        bool, typer.Option("--live", help="Then try the layout, with a small random model.")
    ] = False,
) -> None:
    """Check the settings, the data, the reward, the model and this machine. Trains nothing."""
    from paceline.checks import machine
    from paceline.checks.gpus import find_gpus
    from paceline.checks.preflight import check_inputs, check_run_folder
    from paceline.config import load_config
    from paceline.errors import PacelineError
    from paceline.models.dims import ModelDims
    from paceline.models.length import with_default_length
    from paceline.models.memory import estimate, fit_to_gpu
    from paceline.models.validate import longest

    settings = with_default_length(load_config(config, overrides or []))
    if not live:  # That is also for the config of a run that has gone wrong.
        check_run_folder(settings)
    inputs, gpus = check_inputs(settings), find_gpus()
    dims, length = ModelDims.of(inputs.model), longest(settings, inputs.model)
    gpu_bytes = min((gpu.memory for gpu in gpus), default=0)
    memory = estimate(fit_to_gpu(settings, dims, length, gpu_bytes), dims, length)
    print(
        f"For sequences of {length:,} tokens, each GPU needs about {machine.size(memory.trainer)} "
        f"for the trainer, and at least {machine.size(memory.replica)} for a replica"
    )

    errors, is_elsewhere = [], machine.is_meant_for_elsewhere(settings, gpus)
    for finding in machine.inspect(settings, gpus, dims.parameters, memory):
        if finding.is_fatal and not is_elsewhere:
            errors.append(finding.text)
        else:
            print(f"warning: {finding.text}", file=sys.stderr)
    if errors:
        raise PacelineError("; ".join(errors))
    from paceline.checks.model_path import describe_path  # Last, as importing torch takes seconds.

    print(describe_path(inputs.resolve(settings), length))
    print(f"{config} is fine: {inputs.describe(settings)}")
    if live:
        from paceline.live_check.local import check_live

        check_live(settings)


def data(
    file: Annotated[str, typer.Argument(help="A file, a pattern, hf:owner/name, or a config.")],
    overrides: Overrides = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Show only this many of each environment.")
    ] = None,
) -> None:
    """Show the rows as they will be read, as JSON lines."""
    from paceline.config.load import data_settings, read_settings
    from paceline.data import each_row

    is_config = file.lower().endswith((".yaml", ".yml"))
    own = [] if is_config else [f"data.train={json.dumps([file], ensure_ascii=False)}"]
    settings = read_settings(Path(file) if is_config else None, [*own, *(overrides or [])])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # For `| head`.
    for name, reading in data_settings(settings).items():
        named = {"environment": name} if settings.get("environments") else {}
        for row in itertools.islice(each_row(reading.train, reading), limit):
            sys.stdout.buffer.write(json.dumps(row | named, ensure_ascii=False).encode() + b"\n")
