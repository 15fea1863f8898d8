"""`paceline slurm`."""

import typer

app = typer.Typer()
