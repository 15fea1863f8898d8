"""Decides whether a run may continue from a checkpoint, and says what has changed since."""

import contextlib
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from paceline.checks.preflight import RunInputs
from paceline.config import Config
from paceline.config.schema import ALL_LINEAR, ModelConfig
from paceline.data import Rows
from paceline.errors import PacelineError
from paceline.models.hf import weight_shapes
from paceline.models.hub import model_folder
from paceline.models.loading import weights_fingerprint
from paceline.models.lora.layout import ONLY_BY_NAME, B
from paceline.models.lora.targets import adapter_layout
from paceline.models.spec import ModelSpec
from paceline.run_folder import RunFolder, read_jsonl_backwards
from trainer_svc.checkpoint.manager import CheckpointMetadata
from trainer_svc.learners.state_files import StateFiles

log = logging.getLogger(__name__)

_LORA_BASE = "lora_base"
_MAY_CHANGE = {
    "answers": "the data's answers or other columns",
    "reward_code": "the reward's code",
}


def run_identity(config: Config, inputs: RunInputs, spec: ModelSpec) -> dict[str, Any]:
    """Returns what a checkpoint records of its run's inputs, for a resume to compare."""
    shapes = hashlib.sha256(json.dumps(weight_shapes(spec), sort_keys=True).encode())
    identity: dict[str, Any] = {
        "model.name": shapes.hexdigest(),
        "lora": config.lora.model_dump(mode="json", exclude={"start"}),
        "run.seed": config.run.seed,
    }
    if config.environments:
        identity["environments"] = sorted(inputs.environments)
    for name, view in config.by_environment().items():
        own, prefix = inputs.environments[name], f"environments.{name}." * bool(config.environments)
        identity |= {
            # The ledger names prompts by their position in a seeded order, so neither may change.
            f"{prefix}data.train": own.train.digest,
            f"{prefix}data.shuffle": view.data.shuffle,
            f"{prefix}answers": _digest_of_other_columns(own.train),
            f"{prefix}reward_code": own.reward_sha256,
        }
    if config.lora.rank:
        identity[_LORA_BASE] = weights_fingerprint(spec.folder)
    return identity


def check_resumable(
    config: Config, resumed: CheckpointMetadata | None, identity: dict[str, Any]
) -> None:
    """Raises unless the run can go on from `resumed`, which is None if there is no checkpoint."""
    folder = RunFolder(config.run.dir)
    if not resumed:
        _check_fresh_start(config, folder)
        return
    changed = [key for key, value in resumed.identity.items() if identity.get(key) != value]
    if fixed := [key for key in changed if key != _LORA_BASE and not _harmless(key)]:
        raise PacelineError(f"cannot resume {folder.root}: {fixed[0]} is not what it was")
    if config.lora.rank:
        check_lora_base(resumed, config.model.name, identity[_LORA_BASE])
    if resumed.step > config.grpo.steps:
        raise PacelineError(f"cannot resume at step {resumed.step}: grpo.steps is below that")
    log.info("Resuming from step %d", resumed.step)
    changes = [*map(_harmless, changed), *_changed_settings(resumed.config, config)]
    if changes:
        log.warning("Changed since the checkpoint of step %d: %s", resumed.step, "; ".join(changes))


def with_stored_adapters(config: Config, spec: ModelSpec, checkpoint: Path) -> Config:
    """Adds to `lora.targets` the layers that 0.1.0 adapted by default, and now need naming."""
    dropped = []
    with contextlib.suppress(Exception):  # Any damage is for the restore to find and report.
        dropped = [one for one in _dropped(config, spec, checkpoint) if one.endswith(ONLY_BY_NAME)]
    if not dropped:
        return config
    targets = (*(config.lora.targets or [ALL_LINEAR]), *dropped)
    return config.model_copy(update={"lora": config.lora.model_copy(update={"targets": targets})})


def check_same_adapters(config: Config, spec: ModelSpec, checkpoint: Path) -> None:
    """Raises if the checkpoint has an adapter that the run would lack, and so silently drop."""
    if dropped := _dropped(config, spec, checkpoint):
        raise PacelineError(
            f"cannot resume from {checkpoint}: the adapter of {dropped[0]} can no longer be "
            "trained. Export the checkpoint, and start a run from that model"
        )


def _dropped(config: Config, spec: ModelSpec, checkpoint: Path) -> list[str]:
    """Returns the layers that lose their adapter. One that is still zero has never acted."""
    if not (layout := adapter_layout(spec, config.lora)):
        return []
    files = StateFiles(checkpoint)
    lost = sorted(name for name in files.weight_names - layout.shapes.keys() if name.endswith(B))
    return [name.removesuffix(B) for name in lost if files.read(f"weights/{name}").any()]


def check_lora_base(checkpoint: CheckpointMetadata, model: str, fingerprint: str) -> None:
    """Raises unless `model`, with this fingerprint, is what the checkpoint's adapters belong to."""
    initial = checkpoint.config["model"]["name"]
    if not (expected := checkpoint.identity.get(_LORA_BASE)):
        # Early checkpoints have no fingerprint, so the model that they name has to tell.
        if initial == model:
            return
        if os.path.isabs(initial) and not os.path.isdir(initial):
            log.warning("%s is gone, so %s is taken to be the same model", initial, model)
            return
        expected = weights_fingerprint(model_folder(ModelConfig(name=initial)))
    if fingerprint != expected:
        raise PacelineError(
            f"model.name: {model} has other weights than {initial} had when the LoRA adapters of "
            f"step {checkpoint.step} were trained on it"
        )


def _harmless(key: str) -> str:
    """Returns a phrase for a part of the identity that may change, and "" for any other."""
    environment, _, name = key.removeprefix("environments.").rpartition(".")
    phrase = _MAY_CHANGE.get(name, "")
    return f"{phrase} in {environment}" if phrase and environment else phrase


def _check_fresh_start(config: Config, folder: RunFolder) -> None:
    if folder.model.exists():
        raise PacelineError(f"{folder.root} holds a finished run, and no checkpoint to resume")
    if config.run.resume:
        steps = next(read_jsonl_backwards(folder.metrics), {}).get("step")
        lost = f", and the records of its {steps} steps are dropped" if steps else ""
        log.warning("%s has no checkpoint to resume: the run starts afresh%s", folder.root, lost)


def _changed_settings(stored: dict[str, Any], config: Config) -> list[str]:
    """Returns a phrase for each changed setting that decides what a completion scores."""

    def scoring(settings: dict[str, Any]) -> dict[str, Any]:
        # By file name alone, as a project may move.
        rewards = [reward | {"name": Path(reward["name"]).name} for reward in settings["reward"]]
        agent = settings["agent"].get("name")
        found = {
            "reward": rewards,
            "model.chat_template_kwargs": settings.get("model", {}).get("chat_template_kwargs", {}),
            "agent.name": agent and Path(agent).name,
            **{f"sampling.{name}": value for name, value in settings["sampling"].items()},
        }
        for entry in settings.get("environments", ()):
            own = scoring(entry) | {"weight": entry["weight"]}
            found |= {f"environments.{entry['name']}.{key}": value for key, value in own.items()}
        return found

    now = scoring(config.model_dump(mode="json"))
    return [
        f"{key}, from {json.dumps(before)} to {json.dumps(now.get(key))}"
        for key, before in scoring(stored).items()
        if now.get(key) != before
    ]


def _digest_of_other_columns(rows: Rows) -> str:
    digest = hashlib.sha256()
    for row in rows:
        del row["prompt"]
        digest.update(repr(sorted(row.items())).encode())
    return digest.hexdigest()
