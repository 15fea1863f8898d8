"""What `--model` may name."""

from pathlib import Path

from paceline.run_folder import RunFolder


def loadable(name: str, scratch: Path) -> str:
    """A run's newest weights, a checkpoint's, or the model as it was named."""
    path, run = Path(name), RunFolder(Path(name))
    if not path.is_dir() or (path / "config.json").exists():
        return name
    saved = run.steps_saved()
    # A finished run that was then resumed has a checkpoint that is newer than its model.
    if run.model.exists() and all(p.stat().st_mtime <= run.model.stat().st_mtime for p in saved):
        return str(run.model.absolute())
    if not saved and not (path / "checkpoint.json").exists():
        return name
    from trainer_svc.export import export

    export(path, scratch)
    return str(scratch)
