"""Logs to Weights & Biases. Its runs cannot be cut back, so each start adds one to a group."""

import itertools
import secrets

from paceline.config import Config
from paceline.run_folder import RunFolder, read_jsonl


class WeightsAndBiases:
    """Starts a W&B run, and first sends it the history up to `step`."""

    def __init__(self, config: Config, step: int | None) -> None:
        import wandb

        folder = RunFolder(config.run.dir)
        entity, _, project = str(config.insight.wandb).rpartition("/")
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            group=folder.root.name,
            name=folder.root.name + (f"-from-{step}" if step else ""),
            id=secrets.token_hex(4),  # WANDB_RUN_ID must not lead back to stale steps.
            dir=folder.root,
            config=config.model_dump(mode="json"),
            # Nothing but the settings and the metrics leaves this machine.
            settings=wandb.Settings(
                console="off",
                silent=True,
                disable_git=True,
                disable_code=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )
        if step is not None:
            for row in itertools.takewhile(lambda r: r["step"] <= step, read_jsonl(folder.metrics)):
                self.write(row.pop("step"), {k: v for k, v in row.items() if v is not None})

    def write(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()
