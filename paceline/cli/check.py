"""`paceline check`."""

import typer

from paceline.cli.common import ConfigFile, Overrides

app = typer.Typer()


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check the settings, the data, the reward and the model's name. Trains nothing."""
    from paceline.config import load_config
    from paceline.preflight import preflight

    inputs = preflight(load_config(config, overrides or []))
    print(f"{config} is fine: {len(inputs.train)} prompts, {len(inputs.eval or ())} held out")
