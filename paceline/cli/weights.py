"""What `--model` may name."""

from pathlib import Path

from paceline.run_folder import RunFolder


def loadable(name: str, scratch: Path) -> str:
    """Returns a run's newest weights, a checkpoint's, or the model as it was named."""
    path, run = Path(name), RunFolder(Path(name))
    if not path.is_dir() or (path / "config.json").exists():
        return name
    if run.model_is_newest():
        return str(run.model.absolute())
    if not run.steps_saved() and not (path / "checkpoint.json").exists():
        return name
    from trainer_svc.checkpoint.export import export

    export(path, scratch)
    return str(scratch)
