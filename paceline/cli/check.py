"""`paceline check`."""

import sys

import typer

from paceline.cli.common import ConfigFile, Overrides

app = typer.Typer()


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check the settings, the data, the reward, the model and this machine. Trains nothing."""
    from paceline.checks import machine
    from paceline.checks.preflight import check_inputs, check_run_folder
    from paceline.config import load_config
    from paceline.errors import PacelineError
    from paceline.models.dims import ModelDims
    from paceline.models.length import with_default_length
    from paceline.models.memory import estimate
    from paceline.models.validate import longest

    settings = with_default_length(load_config(config, overrides or []))
    check_run_folder(settings)
    inputs, gpus = check_inputs(settings), machine.visible_gpus()
    dims, length = ModelDims.of(inputs.model), longest(settings, inputs.model)
    memory = estimate(settings, dims, length)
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
    print(f"{config} is fine: {len(inputs.train)} prompts, {len(inputs.eval or ())} held out")
