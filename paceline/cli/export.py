"""`paceline export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

app = typer.Typer()


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(help="Or a run folder, for its newest.")],
    out: Annotated[Path, typer.Argument(help="A folder that is new or empty.")],
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        typer.Option(help="Default: the run's model.dtype, or float32 if that was auto."),
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Of a LoRA run: write the adapter alone, for peft.")
    ] = False,
    base: Annotated[str | None, typer.Option(help="The run's initial model, if it moved.")] = None,
) -> None:
    """Write a checkpoint's weights as a folder that Transformers and vLLM load."""
    from paceline.config.load import read_settings
    from trainer_svc.checkpoint.export import export

    name = base and read_settings(None, [f"model.name={base}"])["model.name"]
    changes = {key: value for key, value in (("dtype", dtype), ("name", name)) if value}
    print(f"Exported {export(checkpoint, out, adapter=adapter, **changes)} to {out}")
