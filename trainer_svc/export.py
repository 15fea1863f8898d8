"""From a checkpoint to a folder that Transformers and vLLM load."""

from pathlib import Path
from typing import Any

import torch

from paceline.config import Config
from paceline.errors import PacelineError, describe
from paceline.models import hf
from paceline.models.files import save_model, tensor_reader
from paceline.models.hub import check_model, model_folder
from paceline.models.lora import Adapters
from paceline.models.spec import ModelSpec
from paceline.run_folder import RunFolder
from trainer_svc import storage
from trainer_svc.checkpoints import verified

_CPU = torch.device("cpu")


def find_checkpoint(path: Path) -> Path:
    """`path` itself, or the newest checkpoint if it is a run folder."""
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
        settings = verified(checkpoint).config
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PacelineError(f"the checkpoint {checkpoint} is damaged: {describe(error)}") from None
    config = Config.model_validate(settings | {"model": settings["model"] | model})
    if adapter and not config.lora.rank:
        raise PacelineError(f"{checkpoint} has no adapter: its run did not set lora.rank")
    try:
        check_model(config.model.name)
    except PacelineError as error:
        raise PacelineError(f"{error}; name the run's initial model with --base") from None

    spec = ModelSpec.load(model_folder(config.model.name), config, _CPU)
    network, read = hf.load_model(spec, _CPU), tensor_reader(checkpoint, "state")
    adapters = Adapters(network, config.lora) if config.lora.rank else None
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            if (saved := read(f"weights/{name}")).shape != parameter.shape:
                raise PacelineError(f"{checkpoint} does not fit {config.model.name}: see {name}")
            parameter.copy_(saved)
    with storage.atomic_folder(out) as partial:
        if adapters and adapter:
            adapters.save(partial, config.model.name)
        else:
            save_model(
                partial, spec, adapters.merged_weights() if adapters else hf.named_weights(network)
            )
    return checkpoint
