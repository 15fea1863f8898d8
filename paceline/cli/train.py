"""The commands that run a trainer."""

from pathlib import Path

import typer

from paceline.cli import ranks
from paceline.cli.common import ConfigFile, Overrides, become_service, outlive_the_terminal

app = typer.Typer()


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run a trainer and its replicas on this machine."""
    from paceline.cli.progress import Display
    from paceline.config import load_config
    from paceline.launch.local import Launcher, prepare
    from paceline.models.length import with_default_length

    outlive_the_terminal()
    settings = with_default_length(load_config(config, overrides or []))
    folder = prepare(settings)
    with Display(settings, folder) as display:
        Launcher(settings, folder, display).run("trainer", [str(config), *(overrides or [])])
    display.summarise()


@app.command()
def trainer(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run the trainer service alone. It waits for replicas."""
    from paceline.config import load_config
    from paceline.distributed.rank_info import rank_from_environment
    from paceline.errors import PacelineError

    overrides = overrides or []
    settings = load_config(config, overrides).trainer
    if given := rank_from_environment(settings.ranks):
        if "ranks" in settings.model_fields_set and settings.ranks != given.world_size:
            raise PacelineError(
                f"trainer.ranks is {settings.ranks}, but {given.world_size} were started"
            )
        if given.rank:
            ranks.rank(given.world_size)
        overrides.append(f"trainer.ranks={given.world_size}")
    _serve_as_trainer(config, overrides, eval_only=False)


@app.command(hidden=True)
def evaluator(config: ConfigFile) -> None:
    """The service behind `paceline eval`."""
    _serve_as_trainer(config, [], eval_only=True)


def _serve_as_trainer(config: Path, overrides: list[str], *, eval_only: bool) -> None:
    import uvloop

    from paceline.config import load_config
    from trainer_svc.main import serve

    outlive_the_terminal()
    become_service()
    serving = serve(load_config(config, overrides), config, eval_only=eval_only)
    uvloop.new_event_loop().run_until_complete(serving)
