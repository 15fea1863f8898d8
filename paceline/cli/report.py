"""`paceline report`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def report(
    run: Annotated[Path, typer.Argument(help="A run folder, finished or not.")],
    output: Annotated[Path | None, typer.Option(help="Default: report.html in RUN.")] = None,
) -> None:
    """Write one HTML page about a run: its charts, its bottleneck and some completions."""
    from paceline.errors import PacelineError
    from paceline.report.page import render
    from paceline.run_folder import RunFolder

    folder = RunFolder(run)
    path = output or folder.report
    if path.suffix not in (".html", ".htm") and path.is_file() and path.stat().st_size:
        raise PacelineError(f"--output: {path} is there already, and is no HTML page")
    page = render(folder)
    try:
        path.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise PacelineError(f"cannot write {path}: {error.strerror}") from None
    print(f"Wrote {path}")
