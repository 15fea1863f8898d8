"""`paceline status`."""

from typing import Annotated

import typer

app = typer.Typer()


@app.command()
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
    from paceline.cli import overview

    if health is not None:
        if run or as_json:
            raise typer.BadParameter("--health takes no run, and no --json")
        raise typer.Exit(0 if overview.is_serving(health) else 1)
    overview.show(run, as_json)
