"""Writes the table of families in docs/models.md, from the registry."""

import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from paceline.models.families.base import ModelFamily
from paceline.models.families.registry import families

_HEADER = "| Models | `model_type` | Images | Megatron-Core |\n|---|---|---|---|\n"


def with_table(page: str) -> str:
    """Returns the page with a current table in place of the one that it has."""
    by_title: dict[str, dict[str, ModelFamily]] = defaultdict(dict)
    for model_type, family in families().items():
        summary = inspect.getdoc(inspect.getmodule(family)) or ""
        by_title[re.split(r", (?:from )?which|\.(?:\s|$)", summary)[0]][model_type] = family
    rows = [_row(title, members) for title, members in by_title.items()]
    return re.sub(re.escape(_HEADER) + r"(\|.*\n)*", lambda _: _HEADER + "".join(rows), page)


def _row(title: str, members: dict[str, ModelFamily]) -> str:
    model_types = ", ".join(f"`{model_type}`" for model_type in members)
    images = "yes" if members.keys() & MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() else ""
    megatron = ""
    if any(family.megatron_weights for family in members.values()):
        megatron = "its own layers"
    elif any(family.tensor_parallel_sizes for family in members.values()):
        megatron = "Transformers' layers"
    return f"| {title} | {model_types} | {images} | {megatron} |\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_table(path.read_text("utf-8")), "utf-8")
