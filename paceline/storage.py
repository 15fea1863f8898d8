"""Writes files so that they survive a crash, and says so plainly when the disk is full."""

import contextlib
import os
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError

from paceline.errors import PacelineError, first_line


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write inside the block into an error that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise PacelineError(f"cannot write {path}: {cause}") from None


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder. It becomes `path` once all of it is on the disk, or never."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            yield partial
            for item in *partial.rglob("*"), partial:
                fsync(item)
            remove_folder(path)
            partial.rename(path)
            fsync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Removes a folder after renaming it, so that a crash cannot leave half of it in place."""
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(doomed))


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def crc(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(16 << 20):
            total = zlib.crc32(block, total)
    return total


def damage(folder: Path, crcs: dict[str, int]) -> str:
    """Says what is wrong with one of these files, or nothing if each has its CRC."""

    def check(name: str) -> str:
        try:
            return "" if crc(folder / name) == crcs[name] else f"{name} fails its checksum"
        except OSError as error:
            return f"{name} cannot be read: {error.strerror}"

    with ThreadPoolExecutor(4) as pool:
        return max(pool.map(check, crcs), default="")


def write_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.touch(mode)
    partial.write_text(text, "utf-8")
    os.replace(partial, path)
