"""Says which quantised checkpoints can be loaded. Imports no torch."""

import contextlib
from pathlib import Path
from typing import Any

import safetensors

from paceline.errors import PacelineError

SCALE_SUFFIX = "_scale_inv"
"""Added to an FP8 tensor's name, it names the scales that the tensor is multiplied by."""

_DEQUANTIZED = ("fp8", "mxfp8", "mxfp4")
_ADVICE = "use the model's unquantised release, or its block-scaled FP8 or MXFP4 one"


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the `quantization_config` of a config.json or of a part of it, or an empty one."""
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    found = (part.get("quantization_config") for part in parts)
    return next((settings for settings in found if settings and isinstance(settings, dict)), {})


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config.json that describes the same model with dequantised weights."""
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def check_method(name: str, config: dict[str, Any]) -> None:
    """Raises if config.json names a quantisation method that cannot be undone."""
    settings = quantization_of(config)
    if settings and (method := settings.get("quant_method")) not in _DEQUANTIZED:
        raise PacelineError(
            f"model.name: {name} is quantised with {method or 'an unnamed method'} (see its "
            f"quantization_config), which Paceline cannot dequantise: {_ADVICE}"
        )


def check_scales(folder: Path) -> None:
    """Raises if an FP8 tensor lacks its scales. It would load without error, as nonsense."""
    dtypes: dict[str, str] = {}
    for path in folder.glob("model*.safetensors"):
        # Loading the weights reports a damaged file.
        with contextlib.suppress(OSError, safetensors.SafetensorError):
            file = safetensors.safe_open(path, "numpy")
            dtypes |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    for name, dtype in dtypes.items():
        if dtype.startswith(("F8_E4", "F8_E5")) and name + SCALE_SUFFIX not in dtypes:
            raise PacelineError(
                f"model.name: {name} in {folder} is quantised to FP8, but has no "
                f"{name}{SCALE_SUFFIX} to dequantise it with: {_ADVICE}"
            )
