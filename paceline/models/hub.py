"""Turns `model.name` into a folder."""

import functools
import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from paceline.config.schema import ModelConfig
from paceline.errors import PacelineError, first_line
from paceline.models.quantization import check_method, check_scales


def check_model(model: ModelConfig) -> dict[str, Any]:
    """Fails unless the model is usable. Returns its config, and fetches nothing else."""
    name, config = model.name, _config_file(model)
    try:
        settings = json.loads(config.read_bytes())
        model_type = settings.get("model_type")
    except OSError as error:
        raise PacelineError(f"model.name: cannot read {config}: {error.strerror}") from None
    except (ValueError, AttributeError):
        raise PacelineError(f"model.name: {config} is not a JSON object") from None
    if not model_type:
        raise PacelineError(f"model.name: {config} has no model_type")
    check_method(name, settings)
    if Path(name).is_absolute():  # The Hub's cache may hold only some of the files so far.
        check_scales(Path(name))
    return settings


def model_folder(model: ModelConfig, with_weights: bool = True) -> Path:
    """Returns the model's folder, after downloading it if it is not on this disk."""
    if Path(name := model.name).is_absolute():
        return Path(name)
    wanted = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
    wanted += ["*.safetensors"] * with_weights + ["*.py"] * model.trust_remote_code
    fetch = functools.partial(huggingface_hub.snapshot_download, name, revision=model.revision)
    folder = Path(fetch(allow_patterns=wanted, ignore_patterns=["*/*", "consolidated*"]))
    if with_weights and not any(folder.glob("*.safetensors")):
        folder = Path(fetch(allow_patterns="pytorch_model*"))
    return folder


def model_file(model: ModelConfig, file: str) -> Path:
    """Returns the path of one of the model's files, and downloads no other."""
    if Path(model.name).is_absolute():
        return Path(model.name, file)
    return Path(huggingface_hub.hf_hub_download(model.name, file, revision=model.revision))


def _config_file(model: ModelConfig) -> Path:
    try:
        return model_file(model, "config.json")
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {model.revision!r}"
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "it is neither a folder nor a model on the Hugging Face Hub"
    except Exception as error:
        reason = f"it is not a folder, and the Hub did not give it ({first_line(error)})"
    raise PacelineError(f"model.name: cannot use {model.name!r}: {reason}")
