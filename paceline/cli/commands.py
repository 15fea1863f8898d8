"""The `paceline` command. Each subcommand imports what it needs when it runs."""

import typer

from paceline.cli import (
    check,
    data,
    evaluate,
    export,
    inference,
    ranks,
    report,
    rollout,
    slurm,
    status,
    train,
)

app = typer.Typer(
    help="Asynchronous GRPO for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_IN_HELP = data, evaluate, export, train, rollout, ranks, check, inference, status, report, slurm
for module in _IN_HELP:
    app.add_typer(module.app)
