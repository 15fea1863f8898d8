"""Draws the pictures for dots.yaml: one to six dots, to be counted."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = "red", "blue", "green", "orange", "purple"
CELLS, CELL, DOT = 4, 32, 22
"""A picture is a grid of cells. Each holds one dot at most, so that no two touch."""


def picture(count: int, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (CELLS * CELL, CELLS * CELL), "white")
    for cell in rng.sample(range(CELLS**2), count):
        x, y = (index * CELL + rng.randint(2, CELL - DOT - 2) for index in divmod(cell, CELLS))
        ImageDraw.Draw(image).ellipse([x, y, x + DOT, y + DOT], fill=rng.choice(COLOURS))
    return image


def main() -> None:
    folder, rng = Path(__file__).parent / "data", random.Random(0)
    folder.mkdir(exist_ok=True)
    for split, size in ("train", 240), ("test", 48):
        with (folder / f"{split}.jsonl").open("w") as rows:
            for index in range(size):
                name, count = f"{split}-{index}.png", 1 + index % 6
                picture(count, rng).save(folder / name)
                row = {"prompt": "How many dots?", "image": name, "answer": str(count)}
                print(json.dumps(row), file=rows)


if __name__ == "__main__":
    main()
