"""Resolves and checks the images that a dataset's rows name."""

import base64
import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from paceline import images
from paceline.errors import PacelineError

_PICTURE = re.compile(r"^(data|https?):|\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic)$", re.IGNORECASE)


def anchor_images(record: Any, folder: str) -> None:
    """Turns bytes into data URLs and makes paths absolute, in place, to mean the same anywhere.

    A string is taken for a path only if `folder` has that file.
    """
    for name, value in record.items() if type(record) is dict else ():
        if name in images.COLUMNS and type(value) is list:
            record[name] = [_within(item, folder) for item in value]
        elif name in images.COLUMNS:
            record[name] = _within(value, folder)
        elif type(value) is list:
            for message in value:  # Plain loops, as every row of every file comes through here.
                if type(message) is dict and type(parts := message.get("content")) is list:
                    for part in filter(images.is_image_part, parts):
                        part |= {k: _within(part[k], folder) for k in images.KEYS if k in part}


def _within(value: Any, folder: str) -> Any:
    if type(value) is dict:
        return {key: _anchored(item, folder) for key, item in value.items()}
    return _anchored(value, folder)


def _anchored(value: Any, folder: str) -> Any:
    if isinstance(value, bytes):
        return f"data:image;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, str) and not images.is_inline(value):
        return path if os.path.isfile(path := os.path.join(folder, value)) else value
    return value


def has_images(rows: Iterable[dict[str, Any]]) -> bool:
    """Returns whether any row means to show an image, even one that cannot be read."""
    for row in rows:
        messages = () if isinstance(row["prompt"], str) else row["prompt"]
        parts = (p for m in messages if isinstance(m.get("content"), list) for p in m["content"])
        if any(map(images.is_image_part, parts)) or any(map(_is_picture, images.of_row(row))):
            return True
    return False


def _is_picture(value: Any) -> bool:
    """Tells an image from the name of a container's, which a column of that name may hold too."""
    return not isinstance(value, str) or bool(_PICTURE.search(value)) or os.path.isfile(value)


def check_images(name: str, rows: Iterable[dict[str, Any]]) -> None:
    """Reads every header, so that no run ends on a missing file."""
    for number, row in enumerate(rows):
        try:
            for source in images.separate(row["prompt"], images.of_row(row))[1]:
                images.check(source)
        except images.ImageError as error:
            raise images.ImageError(f"{name}: prompt {number}: {error}") from None


def refuse_images(name: str, rows: Sequence[dict[str, Any]]) -> None:
    """Raises if an image column holds a picture, which a text model would silently not see.

    Other values pass, as a column of that name may hold the name of a container's image.
    """
    has_column = any(name in rows[0] for name in images.COLUMNS)  # Each row has every column.
    for number, row in enumerate(rows if has_column else ()):
        with contextlib.suppress(images.ImageError):
            for source in images.separate("", images.of_row(row))[1]:
                images.check(source)
                raise PacelineError(
                    f"{name}: prompt {number} has an image, but the model is shown none: "
                    "use an image-text model, or rename the column"
                )


def without_inline_images(value: Any) -> Any:
    """Returns a row as its reward gets it. The pixels travel beside it."""
    if isinstance(value, dict):
        return {key: without_inline_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(without_inline_images, value)]
    return None if isinstance(value, str) and value.startswith("data:image") else value
