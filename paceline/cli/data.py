"""`paceline data`."""

import itertools
import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.common import Overrides

app = typer.Typer()


@app.command()
def data(
    file: Annotated[str, typer.Argument(help="A file, a pattern, hf:owner/name, or a config.")],
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Show only this many.")] = None,
) -> None:
    """Show the rows as they will be read, as JSON lines."""
    from paceline.config.load import read_settings, validated
    from paceline.config.schema import DataConfig
    from paceline.data import each_row

    is_config = file.lower().endswith((".yaml", ".yml"))
    own = [] if is_config else [f"data.train={json.dumps([file], ensure_ascii=False)}"]
    settings = read_settings(Path(file) if is_config else None, [*own, *(overrides or [])])
    own_keys = {key[5:]: value for key, value in settings.items() if key.startswith("data.")}
    reading = validated(DataConfig, own_keys, "data.")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # For `| head`.
    for row in itertools.islice(each_row(reading.train, reading), limit):
        sys.stdout.buffer.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
