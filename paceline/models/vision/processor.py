"""Loads, runs and saves a model's own processor, which makes placeholders and pixel values."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import transformers
from transformers.models.auto.processing_auto import processor_class_from_name

from paceline.images import Image, ImageError

_TOKEN_TYPES = "mm_token_type_ids", "token_type_ids"


class Processed(NamedTuple):
    """What a processor makes of a text and its images."""

    tokens: list[int]
    token_types: dict[str, list[int]]
    """Which tokens are an image's, under the name that the model takes them by, if it does."""
    pixel_inputs: dict[str, Any]

    @property
    def geometry(self) -> dict[str, Any]:
        """The pixel inputs but for the pixels: sizes, grids and masks."""
        return {k: v for k, v in self.pixel_inputs.items() if not k.startswith("pixel_values")}


class Processor:
    """Wraps a Transformers processor. It needs no torchvision if PIL can do the work."""

    def __init__(self, folder: Path, config: Any, tokenizer: Any) -> None:
        if not any(folder.glob("*processor_config.json")):
            raise ImageError("its folder has no preprocessor_config.json")
        path = folder / "processor_config.json"
        self._settings = json.loads(path.read_bytes()) if path.exists() else {}
        named = processor_class_from_name(self._settings.get("processor_class", ""))
        stock = named or transformers.PROCESSOR_MAPPING[type(config)]
        # Its parts for video and audio are left out, which it would refuse.
        lenient: Any = type(stock.__name__, (stock,), {"check_argument_for_proper_class": _accept})
        parts = dict.fromkeys(stock.get_attributes())
        parts |= {"image_processor": _image_processor(folder, config), "tokenizer": tokenizer}
        own = {k: v for k, v in self._settings.items() if k in stock.__init__.__code__.co_varnames}
        self.stock = lenient(**own | parts)

    def __call__(self, images: Sequence[Image], between: str = "a", **options: Any) -> Processed:
        """Processes a prompt of these images, with the text `between` after each."""
        found = self.stock(
            text=[(self.stock.image_token + between) * len(images)],
            images=[[*map(as_pil, images)]],
            add_special_tokens=False,
            padding=False,
            return_tensors="pt",
            **options,
        )
        for unused in "attention_mask", "labels":
            found.pop(unused, None)
        tokens = found.pop("input_ids")[0].tolist()
        token_types = {name: found.pop(name)[0].tolist() for name in _TOKEN_TYPES if name in found}
        return Processed(tokens, token_types, dict(found))

    def save(self, folder: Path) -> None:
        """Writes the settings as they are now, with the limit on an image's tokens in them."""
        self.stock.image_processor.save_pretrained(folder)
        if rest := {k: v for k, v in self._settings.items() if k != "image_processor"}:
            (folder / "processor_config.json").write_text(json.dumps(rest, indent=2))


def as_pil(image: Image) -> PIL.Image.Image:
    return PIL.Image.frombytes("RGB", (image.width, image.height), image.rgb)


def _image_processor(folder: Path, config: Any) -> Any:
    """Prefers PIL to torchvision, which resizes a little differently and may not be everywhere."""
    try:
        auto = transformers.AutoImageProcessor
        return auto.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except ValueError:  # Some folders name a class that Transformers has since dropped.
        return transformers.IMAGE_PROCESSOR_MAPPING[type(config)]["pil"].from_pretrained(folder)


def _accept(*_: Any) -> None:
    pass
