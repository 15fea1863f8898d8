"""Finds the model families in this folder, so that no list of them has to be kept."""

import functools
import importlib
import pkgutil
from pathlib import Path

from paceline.models.families.base import ModelFamily


def family_of(model_type: str) -> ModelFamily:
    """Returns the family of a `model_type`, or the default one if no file lists it."""
    return families().get(model_type) or ModelFamily()


@functools.cache
def families() -> dict[str, ModelFamily]:
    """Returns the family of each listed `model_type`."""
    found: dict[str, ModelFamily] = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        for member in vars(importlib.import_module(f"{__package__}.{file.name}")).values():
            if isinstance(member, type) and issubclass(member, ModelFamily):
                for model_type in member.model_types:
                    if type(found.setdefault(model_type, member())) is not member:
                        raise TypeError(f"two model families list {model_type}")
    return dict(sorted(found.items()))
