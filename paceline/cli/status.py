"""`paceline status`."""

import typer

app = typer.Typer()
