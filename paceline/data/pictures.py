"""The images that rows name."""

import base64
import os
from collections.abc import Iterable
from typing import Any

from paceline import images


def anchor_images(record: Any, folder: str) -> None:
    """In place, bytes become data URLs and paths absolute, to mean the same anywhere.

    A string is taken for a path only if `folder` has that file.
    """

    def anchored(value: Any) -> Any:
        if isinstance(value, bytes):
            return f"data:image;base64,{base64.b64encode(value).decode()}"
        if isinstance(value, str) and not images.is_inline(value):
            return path if os.path.isfile(path := os.path.join(folder, value)) else value
        return value

    def within(value: Any) -> Any:
        return (
            {k: anchored(v) for k, v in value.items()} if type(value) is dict else anchored(value)
        )

    for name, value in record.items() if type(record) is dict else ():
        if name in images.COLUMNS:
            record[name] = [*map(within, value)] if type(value) is list else within(value)
        elif type(value) is list:
            contents = (message.get("content") for message in value if type(message) is dict)
            for part in (part for parts in contents if type(parts) is list for part in parts):
                if images.is_image_part(part):
                    part.update({key: within(part[key]) for key in images.KEYS if key in part})


def check_images(name: str, rows: Iterable[dict[str, Any]]) -> None:
    """Reads every header, so that no run ends on a missing file."""
    for number, row in enumerate(rows):
        try:
            for source in images.separate(row["prompt"], images.of_row(row))[1]:
                images.check(source)
        except images.ImageError as error:
            raise images.ImageError(f"{name}: prompt {number}: {error}") from None


def without_inline_images(value: Any) -> Any:
    """A row as its reward gets it. The pixels travel beside it."""
    if isinstance(value, dict):
        return {key: without_inline_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(without_inline_images, value)]
    return None if isinstance(value, str) and value.startswith("data:image") else value
