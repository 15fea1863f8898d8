"""Turns `model.name` into a folder."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from paceline.errors import PacelineError, first_line
from paceline.models.quantization import check_method, check_scales


def check_model(name: str) -> dict[str, Any]:
    """Fails unless `name` is a usable model. Returns its config, and fetches nothing else."""
    config = _config_file(name)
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


def model_folder(name: str) -> Path:
    """Returns the model's folder, after downloading it if it is not on this disk."""
    if Path(name).is_absolute():
        return Path(name)
    wanted = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
    folder = huggingface_hub.snapshot_download(
        name, allow_patterns=wanted, ignore_patterns=["*/*", "consolidated*"]
    )
    if not any(Path(folder).glob("*.safetensors")):
        folder = huggingface_hub.snapshot_download(name, allow_patterns="pytorch_model*")
    return Path(folder)


def model_file(name: str, file: str) -> Path:
    """Returns the path of one of the model's files, and downloads no other."""
    if Path(name).is_absolute():
        return Path(name, file)
    return Path(huggingface_hub.hf_hub_download(name, file))


def _config_file(name: str) -> Path:
    try:
        return model_file(name, "config.json")
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "it is neither a folder nor a model on the Hugging Face Hub"
    except Exception as error:
        reason = f"it is not a folder, and the Hub did not give it ({first_line(error)})"
    raise PacelineError(f"model.name: cannot use {name!r}: {reason}")
