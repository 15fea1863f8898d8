"""Finds the images that a prompt names, and reads them. Imports no torch."""

import base64
import binascii
import contextlib
import functools
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps

from paceline.errors import PacelineError, first_line

Message = dict[str, Any]
Source = str | bytes | Path
"""A file's path, its bytes, or a data URL."""

COLUMNS = ("image", "images")
KEYS = ("image", "image_url", "url", "path")
"""The keys under which a message's part may name its image."""
MARKER = "<image>"
MAX_IMAGES = 16
MAX_FILE_BYTES = 32 << 20
MAX_FILE_PIXELS = 1 << 26
MAX_ASPECT_RATIO = 200
MAX_PROMPT_PIXELS = 1 << 24
"""The most pixels in a prompt after resizing, as they must fit into one gRPC message."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")

_ORIENTATION = 0x0112


class ImageError(PacelineError):
    """One image cannot be used."""


@dataclass(frozen=True, eq=False)
class Image:
    """An image at the size at which the model sees it. Its pixels are decoded when first used."""

    height: int
    width: int
    decode: Callable[[], bytes]

    @functools.cached_property
    def rgb(self) -> bytes:
        """The pixels, as uint8 [height, width, 3]."""
        return self.decode()

    @classmethod
    def raw(cls, height: int, width: int, rgb: bytes | bytearray) -> "Image":
        if len(rgb) != 3 * height * width:
            raise ImageError("an image's size does not match its pixels")
        return cls(height, width, lambda: bytes(rgb))

    @classmethod
    def blank(cls, height: int, width: int) -> "Image":
        return cls(height, width, lambda: b"\xff" * (3 * height * width))

    @classmethod
    def open(cls, source: Source, resize: Callable[[int, int], tuple[int, int]]) -> "Image":
        """Reads only the header. `resize` maps a height and a width to the model's."""
        name = "an image" if is_inline(source) else f"the image {str(source)[:200]}"
        with _opened(source, f"cannot use {name}") as file:
            # A PNG would be decoded to find this tag, and cameras write no PNGs.
            is_on_its_side = file.format == "JPEG" and file.getexif().get(_ORIENTATION, 0) > 4
            height, width = resize(*(file.size if is_on_its_side else file.size[::-1]))

        def decode() -> bytes:
            with _opened(source, f"cannot decode {name}") as file:
                upright = PIL.ImageOps.exif_transpose(file) if file.format == "JPEG" else file
                background = PIL.Image.new("RGBA", upright.size, "white")
                flat = PIL.Image.alpha_composite(background, upright.convert("RGBA")).convert("RGB")
                return flat.resize((width, height), PIL.Image.Resampling.BICUBIC).tobytes()

        return cls(height, width, decode)


def check(source: Source) -> None:
    Image.open(source, lambda height, width: (height, width))


def is_inline(source: object) -> bool:
    return isinstance(source, bytes) or (isinstance(source, str) and source.startswith("data:"))


@contextlib.contextmanager
def _opened(source: Source, failure: str) -> Iterator[Any]:
    try:
        with PIL.Image.open(_file(source), formats=FORMATS) as file:
            if file.height * file.width > MAX_FILE_PIXELS:
                raise ValueError(f"it has over {MAX_FILE_PIXELS:,} pixels")
            if max(file.size) > MAX_ASPECT_RATIO * min(file.size):
                raise ValueError(f"its aspect ratio is over {MAX_ASPECT_RATIO}")
            yield file
    except PIL.UnidentifiedImageError:
        raise ImageError(f"{failure}: it is none of {', '.join(FORMATS)}") from None
    except Exception as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ImageError(f"{failure}: {cause}") from None


def _file(source: Source) -> Path | io.BytesIO:
    if isinstance(source, str) and is_inline(source):
        try:
            source = base64.b64decode(source.partition(";base64,")[2], validate=True)
        except binascii.Error:
            raise ValueError("its data URL is not base64") from None
    if isinstance(source, str) and "://" in source[:10]:
        raise ValueError("URLs are not fetched: give a path, bytes or a data URL")
    size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
    if size > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    if not (isinstance(source, bytes) or Path(source).is_file()):
        raise ValueError("it is not a regular file")
    return io.BytesIO(source) if isinstance(source, bytes) else Path(source)


def of_row(row: dict[str, Any]) -> list[Any]:
    """Returns what a row's image columns hold."""
    values = [row[name] for name in COLUMNS if row.get(name)]
    return [one for value in values for one in (value if isinstance(value, list) else [value])]


def separate(
    prompt: str | list[Message], beside: Iterable[Any] = ()
) -> tuple[str | list[Message], list[Source]]:
    """Returns the prompt with a bare part for each image, and the images in that order.

    Images `beside` it fill its empty parts and markers, or else open the first user message.
    """
    spare, found = [*map(_source, beside)], list[Source]()
    if isinstance(prompt, str) and not spare:
        return prompt, []
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if spare and not any(map(is_image_part, (p for m in messages for p in _parts(m, True)))):
        first = next((m for m in messages if m["role"] == "user"), messages[0])
        opened = first | {"content": [{"type": "image"}] * len(spare) + _parts(first, False)}
        messages = [opened if message is first else message for message in messages]
    bare, has_markers = [], bool(spare)
    for message in messages:
        parts = _parts(message, has_markers)
        for part in filter(is_image_part, parts):
            own = next(filter(None, map(part.get, KEYS)), None)
            if not (own or spare):
                raise ImageError("the prompt has a place for an image, and no image for it")
            found.append(_source(own) if own else spare.pop(0))
        content = [{"type": "image"} if is_image_part(part) else part for part in parts]
        bare.append(message | {"content": content} if any(map(is_image_part, parts)) else message)
    if spare:
        raise ImageError("there are more images than the prompt has places for")
    if len(found) > MAX_IMAGES:
        raise ImageError(f"a prompt may have {MAX_IMAGES} images, not {len(found)}")
    return bare, found


def _parts(message: Message, has_markers: bool) -> list[Any]:
    content = message.get("content") or ""
    if not isinstance(content, str):  # Parquet gives every part the keys of all the others.
        return [
            {k: v for k, v in part.items() if v is not None} if isinstance(part, dict) else part
            for part in content
        ]
    texts = content.split(MARKER) if has_markers else [content]
    return [p for text in texts for p in ({"type": "image"}, {"type": "text", "text": text})][1:]


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _source(value: Any) -> Source:
    if isinstance(value, dict):  # As OpenAI's clients and `datasets` write them.
        value = next(filter(None, map(value.get, ("bytes", "url", "path", "image"))), None)
    if not isinstance(value, Source):
        raise ImageError(f"an image is a path, bytes or a data URL, not {value!r:.40}")
    return value
