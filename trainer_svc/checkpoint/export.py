"""Turns a checkpoint, or a run's last weights, into a folder that Transformers and vLLM load."""

from collections.abc import Callable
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
from paceline.models.lora.layout import A, AdapterLayout
from paceline.models.lora.peft_folder import write_adapters
from paceline.models.lora.targets import adapter_layout, candidates, layout_of
from paceline.models.saving import save_model
from paceline.models.spec import ModelSpec
from paceline.models.vision.outer import idle_parameters
from paceline.models.weights import Weights
from paceline.run_folder import RunFolder, write_model_step
from trainer_svc.checkpoint.manager import DAMAGE, verified
from trainer_svc.checkpoint.merging import merged_weights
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
    with storage.atomic_folder(out) as partial:
        if not config.lora.rank:
            save_model(partial, spec, _trained(spec, state))
        elif adapter:
            write_adapters(partial, *_adapters(config, spec, state), config.model)
        else:
            save_model(partial, spec, merged_weights(spec, *_adapters(config, spec, state)))
    return checkpoint


def save_final_model(config: Config, spec: ModelSpec, weights: Callable[[], Weights]) -> None:
    """Writes a finished run's `model/` from the learner's weights, which may be adapters."""
    with storage.atomic_folder(RunFolder(config.run.dir).model) as partial:
        if layout := adapter_layout(spec, config.lora):
            factors = dict(weights())
            save_model(partial, spec, merged_weights(spec, layout, factors))
            write_adapters(partial / "adapter", layout, factors, config.model)
        else:
            save_model(partial, spec, weights())
        write_model_step(partial, config.grpo.steps)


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
            saved = _saved(state, name, parameter.shape, spec)
            yield name, saved if is_exact else saved.to(parameter.dtype)


def _adapters(
    config: Config, spec: ModelSpec, state: StateFiles
) -> tuple[AdapterLayout, dict[str, Tensor]]:
    """Returns the adapters that the checkpoint has, whichever the settings would choose today."""
    targets = {one.layer: one for one in candidates(hf.empty_model(spec, torch.device("meta")))}
    layers = {name.removesuffix(A) for name in state.weight_names if name.endswith(A)}
    if lacking := layers - targets.keys():
        raise PacelineError(f"the checkpoint does not fit {spec.folder}: see {min(lacking)}")
    layout = layout_of([one for layer, one in targets.items() if layer in layers], config.lora)
    return layout, {name: _saved(state, name, shape, spec) for name, shape in layout.shapes.items()}


def _saved(state: StateFiles, name: str, shape: tuple[int, ...], spec: ModelSpec) -> Tensor:
    if (saved := state.read(f"weights/{name}")).shape != shape:
        raise PacelineError(f"the checkpoint does not fit {spec.folder}: see {name}")
    return saved
