"""Turns a checkpoint into a folder that Transformers and vLLM load."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline import storage
from paceline.config import Config
from paceline.errors import PacelineError, describe
from paceline.models import hf
from paceline.models.hub import check_model, model_folder
from paceline.models.loading import weights_fingerprint
from paceline.models.lora import Adapters
from paceline.models.saving import save_model
from paceline.models.spec import ModelSpec
from paceline.models.vision.outer import idle_parameters
from paceline.models.weights import Weights
from paceline.run_folder import RunFolder
from trainer_svc.checkpoint.manager import DAMAGE, verified
from trainer_svc.checkpoint.resume import check_lora_base
from trainer_svc.learners.state_files import StateFiles

_CPU = torch.device("cpu")


def find_checkpoint(path: Path) -> Path:
    """Returns `path` itself, or the newest checkpoint if it is a run folder."""
    if found := [path] if (path / "checkpoint.json").exists() else RunFolder(path).steps_saved():
        return found[-1]
    raise PacelineError(f"{path} is neither a checkpoint nor a run folder with one")


@torch.no_grad()
def export(source: Path, out: Path, *, adapter: bool = False, **model: Any) -> Path:
    """Returns the checkpoint that was read. `model` replaces settings of that section."""
    checkpoint, out = find_checkpoint(source), out.absolute()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise PacelineError(f"{out} is not empty")
    try:
        metadata = verified(checkpoint)
    except DAMAGE as error:
        raise PacelineError(f"the checkpoint {checkpoint} is damaged: {describe(error)}") from None
    if Path(model.get("name", "")).is_absolute():  # A folder has no revisions.
        model["revision"] = None
    config = Config.model_validate(metadata.config | {"model": metadata.config["model"] | model})
    if adapter and not config.lora.rank:
        raise PacelineError(f"{checkpoint} has no adapter: its run did not set lora.rank")
    try:
        check_model(config.model)
    except PacelineError as error:
        raise PacelineError(f"{error}; name the run's initial model with --base") from None

    spec = ModelSpec.load(model_folder(config.model), config, _CPU)
    if config.lora.rank:
        check_lora_base(metadata, config.model.name, weights_fingerprint(spec.folder))
    state = StateFiles(checkpoint)
    adapters = _adapters(config, spec, state) if config.lora.rank else None
    with storage.atomic_folder(out) as partial:
        if adapters and adapter:
            adapters.save(partial, config.model)
        else:
            weights = adapters.merged_weights() if adapters else _trained(spec, state)
            save_model(partial, spec, weights)
    return checkpoint


def _trained(spec: ModelSpec, state: StateFiles) -> Weights:
    """Yields the parameters one at a time, so that a model of any size can be exported."""
    model = hf.empty_model(spec, torch.device("meta"))
    known = {f"weights/{name}" for name in model.state_dict()}
    if unknown := {name for name in state.names if name.startswith("weights/")} - known:
        raise PacelineError(f"the checkpoint does not fit {spec.folder}: see {min(unknown)}")
    idle = idle_parameters(model, bool(spec.vision))
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and name not in idle:
            is_exact = hf.stays_in_float32(model, name, spec.dtype)
            saved = _saved(state, name, parameter, spec)
            yield name, saved if is_exact else saved.to(parameter.dtype)


def _adapters(config: Config, spec: ModelSpec, state: StateFiles) -> Adapters:
    model = hf.load_model(spec, _CPU)
    matches = (re.match(r"weights/(.+)\.lora_A\.", name) for name in state.names)
    layers = sorted(match[1] for match in matches if match)
    if lacking := set(layers) - dict(model.named_modules()).keys():
        raise PacelineError(f"the checkpoint does not fit {spec.folder}: see {min(lacking)}")
    adapters = Adapters(model, config.lora, layers)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(_saved(state, name, parameter, spec))
    return adapters


def _saved(state: StateFiles, name: str, parameter: Tensor, spec: ModelSpec) -> Tensor:
    if (saved := state.read(f"weights/{name}")).shape != parameter.shape:
        raise PacelineError(f"the checkpoint does not fit {spec.folder}: see {name}")
    return saved
