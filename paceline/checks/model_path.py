"""Says how a run's model will be run, without fetching its weights. This imports torch."""

import torch

from paceline.config import Config
from paceline.models.hub import model_folder
from paceline.models.probe import probe
from paceline.models.spec import ModelSpec, read_config


def describe_path(config: Config, max_length: int) -> str:
    folder = model_folder(config.model, with_weights=False)
    if config.model.images:  # This raises if the model cannot be shown any.
        spec = ModelSpec.load(folder, config, torch.device("cpu"))
    else:
        spec = ModelSpec(folder, read_config(folder, config.model), None, torch.float32, max_length)
    kind, path = spec.config.model_type, probe(spec)
    return f"In the Transformers learner and the embedded engine, this {kind} model takes {path}"
